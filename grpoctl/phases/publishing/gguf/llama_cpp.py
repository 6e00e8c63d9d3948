"""llama.cpp's programs: finding them, converting and quantising."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from ....core.errors import RunError, UsageError, import_extra, unknown

CONVERTER = "convert_hf_to_gguf.py"
INSTALL = "conda install -c conda-forge llama.cpp=8646"  # Later builds there lack the converter.
FLOATS = {"fp32": "F32", "bf16": "BF16", "fp16": "F16"}
USUAL = "Q8_0"


@dataclass(frozen=True)
class LlamaCpp:
    converter: str
    quantiser: str
    server: str

    def quantisation(self, name: str) -> str:
        """The quantiser's spelling of a type that it lists."""
        said = subprocess.run([self.quantiser, "--help"], capture_output=True, text=True, errors="replace")
        known = set(re.findall(r"^\s*\d+\s+or\s+(\w+)\s*:", said.stdout, re.MULTILINE))
        if not known:
            raise UsageError(f"{self.quantiser} does not work: {cause_in(said.stderr)}\nInstall it again.")
        if name.upper() not in known:
            raise unknown("quantisation", name.upper(), known)
        return name.upper()

    def convert(self, model: Path, dtype: str, quantisation: str, name: str, file: Path) -> None:
        """Convert without rounding, so that the quantiser starts from the weights as they are."""
        whole = file if quantisation == FLOATS[dtype] else file.with_name("unquantised.gguf")
        options = ["--outfile", str(whole), "--outtype", FLOATS[dtype].lower(), "--model-name", name]
        _run("converter", sys.executable, self.converter, model, *options)
        if whole != file:
            _run("quantiser", self.quantiser, whole, file, quantisation)
            whole.unlink()


def find_llama_cpp() -> LlamaCpp:
    """Look in the checkout that $LLAMA_CPP names and in its build, and then on the PATH."""
    checkout = os.environ.get("LLAMA_CPP")
    places = [*([checkout, f"{checkout}/build/bin"] if checkout else []), *os.get_exec_path()]
    names = (CONVERTER, "llama-quantize", "llama-server")
    found = {name: shutil.which(name, os.F_OK, os.pathsep.join(places)) or "" for name in names}
    if missing := [name for name, path in found.items() if not path]:
        raise UsageError(
            f"--gguf needs llama.cpp's {' and '.join(missing)}. To install: {INSTALL}\n"
            "Or set $LLAMA_CPP to a checkout of https://github.com/ggml-org/llama.cpp that you have built."
        )
    for module in ("gguf", "sentencepiece"):  # The converter's, which runs in this Python.
        import_extra(module, "gguf")
    return LlamaCpp(*found.values())


def _run(what: str, *command: str | Path) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        raise RunError(f"llama.cpp's {what} failed: {cause_in(done.stdout)}")


def cause_in(output: str) -> str:
    """The line of a program's output that says why it failed. llama.cpp's first such line is its most exact one."""
    lines = output.strip().splitlines() or ["It said nothing."]
    faults = [line for line in lines if re.search(r"\b(error|failed)\b", line, re.IGNORECASE)]
    return (faults[0] if faults and "Traceback" not in output else lines[-1]).strip()[:400]

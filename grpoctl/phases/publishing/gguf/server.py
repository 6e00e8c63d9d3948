"""Asking llama.cpp what it makes of a file, through a `llama-server` on a socket that only this process knows."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from ....core.errors import RunError
from ....rollout.samplers.vllm_process import WATCHED
from .llama_cpp import cause_in

SECONDS = 1800


class Server:
    def __init__(self, address: Path) -> None:
        self._address = address

    def ids(self, text: str) -> list[int]:
        """The tokens of a prompt, with whatever llama.cpp puts before every one."""
        return list(self.call("/tokenize", {"content": text, "add_special": True})["tokens"])

    def prompt(self, messages: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any]) -> str:
        """The messages in the file's own chat template."""
        return str(self.call("/apply-template", {"messages": messages, "chat_template_kwargs": arguments})["prompt"])

    def logprob(self, context: Sequence[int], token: int) -> float | None:
        """None for a token that is only part of a character, of which the server says nothing."""
        with suppress(Refused):
            for entry in self._force(context, token).get("completion_probabilities", []):
                return float(entry["logprob"]) if entry["id"] == token else None
        return None

    def stops_at(self, context: Sequence[int], token: int) -> bool:
        return bool(self._force(context, token, limit=2)["stop_type"] == "eos")

    def _force(self, context: Sequence[int], token: int, limit: int = 1) -> Any:
        """A bias makes the server pick the token. The log-prob that it reports is from before any bias."""
        body = {"prompt": context, "n_predict": limit, "logit_bias": [[token, 1e4]], "temperature": 0, "n_probs": 1}
        return self.call("/completion", body)

    def call(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        with closing(HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(SECONDS)
            connection.sock.connect(str(self._address))
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        if response.status != 200:
            raise Refused(f"llama.cpp's server refused {path}: {text:.400}")
        return json.loads(text)


class Refused(RunError):
    pass


@contextmanager
def running(program: str, file: Path, context: int, threads: int) -> Iterator[Server]:
    """The server ends with this process, however that ends."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_")}
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as output:
        address = Path(folder, "llama.sock")
        options = ["--model", str(file), "--host", str(address), "--ctx-size", str(context), "--parallel", "1"]
        with subprocess.Popen(
            ["sh", "-c", WATCHED, "sh", program, *options, "--threads", str(threads)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        ) as process:
            try:
                yield _once_loaded(Server(address), process)
            except (OSError, HTTPException) as error:
                cause = cause_in(log.read_text(errors="replace"))
                raise RunError(f"llama.cpp cannot run the file that it made: {cause}") from error


def _once_loaded(server: Server, process: subprocess.Popen[bytes]) -> Server:
    deadline = time.monotonic() + SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError, HTTPException, Refused):
            server.call("/health")
            return server
        time.sleep(0.1)
    raise ConnectionError

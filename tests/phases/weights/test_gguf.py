"""`export --gguf` with llama.cpp's real converter, quantiser and server, and its Modelfile in a real Ollama."""

import json
import os
import shutil
import socket
import string
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import tiny
import tiny_vision
from transformers import AutoTokenizer

from grpoctl.core.settings import RolloutSettings
from grpoctl.phases.publishing.gguf.llama_cpp import CONVERTER, cause_in
from grpoctl.phases.publishing.gguf.modelfile import frame_of, modelfile

VENV = Path(__file__).parents[3] / ".venv"
TOOLS = f"{VENV}/tools/bin:{VENV}/ollama/bin:{os.environ['PATH']}"
TEMPLATE = '{{ bos_token }}{{ mood }} {"\t' + tiny.CHATML
real = pytest.mark.skipif(
    not all(shutil.which(name, path=TOOLS) for name in (CONVERTER, "llama-server", "ollama")),
    reason="Needs llama.cpp and Ollama, which .ci/system installs.",
)


@pytest.fixture
def model(tiny_model, home, monkeypatch):
    """The tiny model with a tokenizer of Llama 2's kind: the converter takes only byte-level ones that it knows."""
    from tokenizers import Tokenizer, decoders, models, normalizers, processors
    from transformers import PreTrainedTokenizerFast

    monkeypatch.setenv("PATH", TOOLS)
    special = ["<s>", "<|im_start|>", "<|im_end|>"]
    singles = "▁" + string.ascii_letters + string.digits + string.punctuation
    words = [*special, *singles, *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, [], byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    core.add_special_tokens(special)
    folder = tiny.make_model(home.parent, vocab_size=len(words))
    named = {"bos_token": "<s>", "eos_token": "<|im_end|>", "extra_special_tokens": special, "add_prefix_space": False}
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **named).save_pretrained(folder)
    return folder


@pytest.fixture
def ollama(home, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {"PATH": TOOLS, "HOME": str(home.parent), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    with (
        subprocess.Popen(["ollama", "serve"], env=environment) as server,
        httpx.Client(base_url=f"http://{host}", trust_env=False, timeout=120) as client,
    ):

        def create(folder):
            while server.poll() is None:
                with suppress(httpx.ConnectError):
                    client.get("/")
                    break
                time.sleep(0.1)
            subprocess.run(["ollama", "create", "my-model", "-f", "Modelfile"], cwd=folder, env=environment, check=True)
            return lambda **body: client.post("/api/chat", json={"model": "my-model", "stream": False} | body).json()

        try:
            yield create
        finally:
            server.terminate()


@real
def test_the_file_is_the_trained_policy_and_ollama_prompts_it_as_training_did(cli, train, model, ollama):
    prompting = ["--system", 'Say "it"', "--template-arg", "mood=calm", "--prefill", "So:", "--stop", "\\n\\n"]
    train("--model", model, *prompting, "--holdout", 0.05, "--learning-rate", 0.02, train__guard=False)
    done = cli("export", "run1", "--gguf", "f16", "--out", "out", "--json")
    result = json.loads(done.stdout)
    assert "Warning" not in done.stderr and result["gguf"]["stop"] == ["<|im_end|>", "\n\n"]
    assert 0 < result["logprob_gap"]["mean"] < 0.01 and result["logprob_gap"]["tokens"] > 16
    assert {Path(name).suffix for name in result["files"]} == {"", ".gguf", ".json", ".md", ".png"}
    assert "Converting to GGUF (F16) changed" in Path("out/README.md").read_text()

    ask = ollama("out")
    (episode,) = cli.json("show", "run1", "--split", "test", "--step", result["checkpoint"], "--tokens")["episodes"]
    _, question, reply = ({key: message[key] for key in ("role", "content")} for message in episode["messages"])
    answer = ask(messages=[question], options={"num_predict": 4, "num_thread": 1})
    assert "So:" + answer["message"]["content"] == reply["content"]
    assert answer["prompt_eval_count"] == len(
        AutoTokenizer.from_pretrained(model).tokenize(episode["tokens"][0]["text"])
    )
    longer = ask(messages=[question, answer["message"], question], options={"num_thread": 1}, _debug_render_only=True)[
        "_debug_info"
    ]["rendered_template"]
    messages = [{"role": "system", "content": 'Say "it"'}, question, reply, question]
    options = {"tokenize": False, "add_generation_prompt": True, "mood": "calm"}
    assert f"<s>{longer}" == AutoTokenizer.from_pretrained(model).apply_chat_template(messages, **options) + "So:"


@real
def test_what_llama_cpp_cannot_make_is_refused_and_nothing_is_written(cli, train, write, monkeypatch):
    train("--steps", 1)
    export = ["export", "run1", "--out", "out", "--gguf"]
    monkeypatch.setenv("PATH", "")
    assert "conda install -c conda-forge llama.cpp" in cli(*export, status=2).stderr
    monkeypatch.setenv("PATH", TOOLS)
    assert "Did you mean 'Q4_K_M'" in cli(*export, "q4_km", status=2).stderr
    write(CONVERTER, "raise NotImplementedError('BPE pre-tokenizer was not recognized')")
    monkeypatch.setenv("LLAMA_CPP", ".")
    assert "converter failed: NotImplementedError: BPE" in cli(*export, status=1).stderr
    assert not list(Path().glob("*out*")) and not list(Path().glob(".export-*"))


@real
def test_a_model_that_takes_images_is_refused(cli, train, home, monkeypatch):
    train("--model", tiny_vision.make_model(home.parent), "--steps", 1)
    monkeypatch.setenv("PATH", TOOLS)
    assert "takes images" in cli("export", "run1", "--out", "out", "--gguf", status=2).stderr
    assert not Path("out").exists()


def test_a_template_that_go_cannot_say_is_left_out_with_a_warning(caplog):
    frame = frame_of(lambda messages: messages[-1].content)
    text = modelfile("a.gguf", frame, ['"""'], RolloutSettings(), 0)
    assert "TEMPLATE" not in text and "stop" not in text
    assert "has no template" in caplog.text and "lacks PARAMETER stop" in caplog.text


def test_the_cause_of_a_failure_is_its_first_fault():
    assert cause_in("loading\nerror loading model: no such tensor\nmain: failed\nexiting").endswith("no such tensor")

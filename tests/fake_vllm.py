"""A stand-in for a vLLM or SGLang server, with faults to order. It samples with stock transformers and PEFT.

It has one kind's routes, and refuses with that kind's status. As a program it takes the arguments of `vllm serve`.
"""

import json
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Annotated

import torch
from peft import PeftModel
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError
from transformers import AutoModelForCausalLM, AutoTokenizer

Name = Annotated[str, Field(min_length=1)]
Tokens = Annotated[list[NonNegativeInt], Field(min_length=1)]
ROUTES = {
    "vllm": {
        "/health": ("GET", "nothing"),
        "/v1/models": ("GET", "list_models"),
        "/v1/completions": ("POST", "complete"),
        "/detokenize": ("POST", "detokenize"),
        "/v1/load_lora_adapter": ("POST", "load_adapter"),
        "/v1/unload_lora_adapter": ("POST", "unload_adapter"),
        "/collective_rpc": ("POST", "call_workers"),
        "/reset_prefix_cache": ("POST", "nothing"),
    },
    "sglang": {
        "/health": ("GET", "nothing"),
        "/generate": ("POST", "generate"),
        "/load_lora_adapter": ("POST", "load_adapter"),
        "/unload_lora_adapter": ("POST", "unload_adapter"),
        "/update_weights_from_disk": ("POST", "update_weights"),
    },
}


class Refusal(Exception):
    """Its arguments are a status and a message."""


class Sampling(BaseModel):
    temperature: float = Field(1, ge=0)
    top_p: float = Field(1, gt=0, le=1)
    top_k: int = Field(-1, ge=-1)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, gt=0)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    stop: list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True


class Completion(Sampling):
    """vLLM ignores a field that it does not know."""

    model: str | None = None
    prompt: Tokens
    max_tokens: int = Field(16, ge=1)
    seed: int = Field(0, ge=-(2**63), lt=2**63)
    logprobs: NonNegativeInt | None = None
    prompt_logprobs: NonNegativeInt | None = None
    return_token_ids: bool = False


class Detokenizing(BaseModel):
    model: str | None = None
    tokens: list[NonNegativeInt]


class SglangSampling(Sampling, extra="forbid"):
    max_new_tokens: NonNegativeInt = 128
    sampling_seed: int = 0


class Generation(BaseModel):
    input_ids: Tokens
    sampling_params: SglangSampling = SglangSampling()
    lora_path: str | None = None
    return_logprob: bool = False


class Unloading(BaseModel):
    lora_name: Name


class Loading(Unloading):
    lora_path: Name


class Call(BaseModel):
    method: Name
    kwargs: dict[str, str] = {}


class Update(BaseModel):
    model_path: Name


class FakeServer(ThreadingHTTPServer):
    """`stale_after`: loads that it heeds. `dies_after`: replies that it gives. `raw`: log-probs ignore temperature.

    `overshoot`: tokens that it gives after a stop string, as when it takes several in a step.
    `context`: the tokens that fit, by default the model's. `noise`: gives the error in each log-prob that it reports.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, folder, port=0, kind="vllm", stale_after=1000, dies_after=10**6, raw=False, context=None):
        super().__init__(("127.0.0.1", port), Handler)
        self.url, self.folder, self.kind = f"http://127.0.0.1:{self.server_port}", folder, kind
        self.stale_after, self.dies_after, self.raw = stale_after, dies_after, raw
        self.words, self.overshoot = AutoTokenizer.from_pretrained(folder), 0
        self.models = {"base": AutoModelForCausalLM.from_pretrained(folder)}
        self.latest, self.loaded, self.requests, self.lock = self.models["base"], [], [], threading.Lock()
        self.context, self.noise = context or self.latest.config.max_position_embeddings, lambda: 0
        self.not_found = 404 if kind == "vllm" else 400

    def answer(self, method, path, body):
        """The status, and the value to send as JSON."""
        wanted, route = ROUTES[self.kind].get(path.partition("?")[0], (None, None))
        if method != wanted:
            return (405, {"detail": "Method Not Allowed"}) if wanted else (404, {"detail": "Not Found"})
        try:
            return 200, getattr(self, route)(body)
        except ValidationError as error:
            return 400, {"error": {"message": str(error)}}
        except Refusal as refusal:
            return refusal.args[0], {"error": {"message": refusal.args[1]}}

    def nothing(self, _):
        pass

    def list_models(self, _):
        return {
            "data": [{"id": name, "max_model_len": self.context if name == "base" else None} for name in self.models]
        }

    def complete(self, body):
        asked = Completion.model_validate_json(body)
        ids, logprobs = self.sample(asked.model, asked.prompt, asked.max_tokens, asked.seed, asked)
        choice = {"token_ids": ids if asked.return_token_ids else None}
        if asked.prompt_logprobs is not None:  # They are never at the request's temperature.
            with torch.no_grad():
                rows = self.models[asked.model or "base"](torch.tensor([asked.prompt])).logits[0].log_softmax(-1)
            entries = [{id_: {"logprob": float(row[id_])}} for id_, row in zip(asked.prompt[1:], rows, strict=False)]
            choice["prompt_logprobs"] = [None, *entries]
        return {"choices": [choice | {"logprobs": None if asked.logprobs is None else {"token_logprobs": logprobs}}]}

    def detokenize(self, body):
        asked = Detokenizing.model_validate_json(body)
        if (asked.model or "base") not in self.models:
            raise Refusal(self.not_found, f"The model {asked.model} does not exist")
        return {"prompt": self.words.decode(asked.tokens)}

    def generate(self, body):
        asked = Generation.model_validate_json(body)
        if (how := asked.sampling_params).top_k == 0:
            raise Refusal(400, "top_k is -1 or at least 1")
        if how.ignore_eos:  # Here it turns off the stop ids too.
            how = how.model_copy(update={"stop_token_ids": []})
        reply = self.sample(asked.lora_path, asked.input_ids, how.max_new_tokens, how.sampling_seed, how)
        entries = [[logprob, id_, None] for id_, logprob in zip(*reply, strict=True)]
        return {"meta_info": {"output_token_logprobs": entries} if asked.return_logprob else {}}

    def load_adapter(self, body):
        asked = Loading.model_validate_json(body)
        if asked.lora_name in self.models:
            raise Refusal(400, f"The adapter {asked.lora_name} is loaded already")
        if not Path(asked.lora_path, "adapter_config.json").is_file():
            raise Refusal(self.not_found, f"There is no adapter at {asked.lora_path}")
        base = AutoModelForCausalLM.from_pretrained(self.folder)
        self.load(asked.lora_name, lambda: PeftModel.from_pretrained(base, asked.lora_path))

    def unload_adapter(self, body):
        name = Unloading.model_validate_json(body).lora_name
        if name == "base" or not self.models.pop(name, None):
            raise Refusal(self.not_found, f"The adapter {name} is not loaded")

    def call_workers(self, body):
        asked = Call.model_validate_json(body)
        if (asked.method, *asked.kwargs) != ("reload_weights", "weights_path"):
            raise Refusal(500, f"A worker cannot do {asked}")
        self.load_weights(asked.kwargs["weights_path"], failure=500)

    def update_weights(self, body):
        self.load_weights(Update.model_validate_json(body).model_path, failure=400)

    def load_weights(self, folder, failure):
        if not any(Path(folder).glob("model*.safetensors")):
            raise Refusal(failure, f"There are no weights at {folder}")
        self.load("base", lambda: AutoModelForCausalLM.from_pretrained(folder))

    def load(self, name, make):
        self.loaded.append(name)
        self.latest = self.models[name] = make() if len(self.loaded) <= self.stale_after else self.latest

    @torch.no_grad()
    def sample(self, name, prompt, most, seed, how):
        if (model := self.models.get(name or "base")) is None:
            raise Refusal(self.not_found, f"The model {name} does not exist")
        if max(prompt) >= model.config.vocab_size:
            raise Refusal(400, f"The token {max(prompt)} is out of the vocabulary")
        if len(prompt) + most > self.context:
            raise Refusal(400, f"{len(prompt) + most} tokens are more than the model's context")
        self.requests.append(how.model_dump(exclude_unset=True) | {"prompt": prompt})
        stops = {*how.stop_token_ids, *([] if how.ignore_eos else [self.words.eos_token_id])}
        stream, ids, logprobs = torch.Generator().manual_seed(seed), [], []
        while len(ids) < most and not stops.intersection(ids[-1:]):
            logits = model(torch.tensor([prompt + ids])).logits[0, -1]
            scaled = (logits / (how.temperature or 1)).log_softmax(-1)
            scaled = scaled.masked_fill(scaled.exp() < how.min_p * scaled.max().exp(), -torch.inf).log_softmax(-1)
            ids.append(int(scaled.exp().multinomial(1, generator=stream) if how.temperature else scaled.argmax()))
            logprobs.append(float((logits.log_softmax(-1) if self.raw else scaled)[ids[-1]]) + self.noise())
            text = self.words.decode(ids[: -self.overshoot or None], skip_special_tokens=how.skip_special_tokens)
            if any(string in text for string in how.stop):
                break
        return ids, logprobs


class Handler(BaseHTTPRequestHandler):
    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            if len(self.server.requests) >= self.server.dies_after:
                return
            status, value = self.server.answer(self.command, self.path, body)
        data = json.dumps(value).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    port, length = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--port", "--max-model-len"))
    FakeServer(sys.argv[2], int(port), context=None if length == "auto" else int(length)).serve_forever()

"""A stand-in for a vLLM or SGLang server, with faults to order. It samples with stock transformers and PEFT.

As a program it takes the arguments of `vllm serve`.
"""

import json
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer


class FakeServer(ThreadingHTTPServer):
    """`stale_after`: loads that it heeds. `dies_after`: replies that it gives. `raw`: log-probs ignore temperature.

    `overshoot`: tokens that it gives after a stop string, as when it takes several in a step.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, folder, port=0, stale_after=1000, dies_after=10**6, raw=False):
        super().__init__(("127.0.0.1", port), Handler)
        self.url, self.folder = f"http://127.0.0.1:{self.server_port}", folder
        self.stale_after, self.dies_after, self.raw = stale_after, dies_after, raw
        self.words, self.overshoot = AutoTokenizer.from_pretrained(folder), 0
        self.models = {"base": AutoModelForCausalLM.from_pretrained(folder)}
        self.latest, self.loaded, self.requests, self.lock = self.models["base"], [], [], threading.Lock()

    def load(self, name, make):
        self.loaded.append(name)
        self.latest = self.models[name] = make() if len(self.loaded) <= self.stale_after else self.latest

    def answer(self, path, body):
        if path.endswith("/load_lora_adapter"):
            base = AutoModelForCausalLM.from_pretrained(self.folder)
            self.load(body["lora_name"], lambda: PeftModel.from_pretrained(base, body["lora_path"]))
        elif path.endswith("/unload_lora_adapter"):
            del self.models[body["lora_name"]]
        elif path == "/collective_rpc":
            self.load("base", lambda: AutoModelForCausalLM.from_pretrained(body["kwargs"]["weights_path"]))
        elif path == "/v1/completions":
            ids, logprobs = self.sample(body["model"], body["prompt"], body["max_tokens"], body["seed"], body)
            return {"choices": [{"token_ids": ids, "logprobs": {"token_logprobs": logprobs}}]}
        elif path == "/generate":
            how = body["sampling_params"]
            reply = self.sample(body["lora_path"], body["input_ids"], how["max_new_tokens"], how["sampling_seed"], how)
            return {"meta_info": {"output_token_logprobs": [[p, id_, None] for id_, p in zip(*reply, strict=True)]}}
        return {"data": [{"id": "base"}]}

    @torch.no_grad()
    def sample(self, name, prompt, most, seed, how):
        self.requests.append(how | {"prompt": prompt})
        stream, ids, logprobs = torch.Generator().manual_seed(seed), [], []
        while len(ids) < most and not set(ids[-1:]) & set(how["stop_token_ids"]):
            logits = self.models[name or "base"](torch.tensor([prompt + ids])).logits[0, -1]
            scaled = (logits / (how["temperature"] or 1)).log_softmax(-1)
            scaled = scaled.masked_fill(scaled.exp() < how["min_p"] * scaled.max().exp(), -torch.inf).log_softmax(-1)
            ids.append(int(scaled.exp().multinomial(1, generator=stream) if how["temperature"] else scaled.argmax()))
            logprobs.append(float((logits.log_softmax(-1) if self.raw else scaled)[ids[-1]]))
            text = self.words.decode(ids[: -self.overshoot or None], skip_special_tokens=how["skip_special_tokens"])
            if any(string in text for string in how["stop"]):
                break
        return ids, logprobs


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        with self.server.lock:
            if len(self.server.requests) >= self.server.dies_after:
                return
            data = json.dumps(self.server.answer(self.path, body)).encode()
        with suppress(OSError):
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    FakeServer(sys.argv[2], int(sys.argv[sys.argv.index("--port") + 1])).serve_forever()

"""Inference servers over HTTP. Token ids go in and come out, and every sampling setting is sent."""

import os
from pathlib import Path
from typing import Any

import httpx

from ...core.errors import RunError
from .sampler import Request

Reply = tuple[list[int], list[float]]


class Unreachable(Exception):
    """The server is gone, or failed of itself. Another may still answer."""


class Server:
    """A thread-safe client of one server. `adapter` is the name of a loaded one, or None for the base."""

    key_variable = ""

    def __init__(self, url: str, timeout: float) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._key = os.environ.get(self.key_variable, "").strip()
        self._client = httpx.Client(
            base_url=self.url,
            timeout=httpx.Timeout(timeout, connect=10),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # A proxy for the internet cannot reach a cluster's own hosts.
        )

    def close(self) -> None:
        self._client.close()

    def call(self, path: str, body: dict[str, Any] | None = None) -> httpx.Response:
        try:
            response = self._client.get(path) if body is None else self._client.post(path, json=body)
        except httpx.TransportError as error:
            raise Unreachable(f"{self.url}: {type(error).__name__}") from None
        if response.is_success:
            return response
        said = response.text.replace(self._key or "\0", "<key>")
        fault = f"{self.url}{path} answered {response.status_code}: {said:.300}"
        raise (
            Unreachable(fault) if response.is_server_error else RunError(f"{fault}\nSee docs/scaling.md for its flags.")
        )

    def generate(self, request: Request, adapter: str | None) -> Reply:
        try:
            ids, logprobs = self._generate(request, adapter)
            if 0 < len(ids) == len(logprobs) <= request.max_new_tokens:
                return list(map(int, ids)), list(map(float, logprobs))
        except (ValueError, LookupError, TypeError):
            pass
        raise RunError(f"{self.url} did not give token ids with their log-probs. It may be too old, or another kind.")

    def _generate(self, request: Request, adapter: str | None) -> Reply:
        raise NotImplementedError

    def load_adapter(self, name: str, folder: Path) -> None:
        raise NotImplementedError

    def unload_adapter(self, name: str) -> None:
        raise NotImplementedError

    def load_weights(self, folder: Path) -> None:
        raise NotImplementedError


def _sampling(request: Request) -> dict[str, Any]:
    """Every sampling setting, lest the model's generation config fill one in. Only our own stops end a reply."""
    decoding = request.decoding
    return {
        "temperature": decoding.temperature,
        "top_p": decoding.top_p,
        "top_k": decoding.top_k or -1,
        "min_p": decoding.min_p,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "stop_token_ids": sorted(decoding.stop_ids),
        "stop": list(decoding.stop.strings) if decoding.stop else [],
        "skip_special_tokens": False,  # A stop string may hold one.
        "spaces_between_special_tokens": False,
    }


class Vllm(Server):
    key_variable = "VLLM_API_KEY"
    _base: str | None = None

    def _generate(self, request: Request, adapter: str | None) -> Reply:
        if self._base is None:
            self._base = self.call("/v1/models").json()["data"][0]["id"]  # Adapters are listed after it.
        body = {"model": adapter or self._base, "prompt": list(request.context), "max_tokens": request.max_new_tokens}
        body |= {"seed": request.seed, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        choice = self.call("/v1/completions", body | _sampling(request)).json()["choices"][0]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def load_adapter(self, name: str, folder: Path) -> None:
        self.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def unload_adapter(self, name: str) -> None:
        self.call("/v1/unload_lora_adapter", {"lora_name": name})

    def load_weights(self, folder: Path) -> None:
        self.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        self.call("/reset_prefix_cache", {})


class Sglang(Server):
    key_variable = "SGLANG_API_KEY"

    def _generate(self, request: Request, adapter: str | None) -> Reply:
        # Its ignore_eos also turns off the stop ids.
        own = {"max_new_tokens": request.max_new_tokens, "ignore_eos": not request.decoding.stop_ids}
        body: dict[str, Any] = {"input_ids": list(request.context), "lora_path": adapter, "return_logprob": True}
        body["sampling_params"] = _sampling(request) | own | {"sampling_seed": request.seed % 2**31}
        entries = self.call("/generate", body).json()["meta_info"]["output_token_logprobs"]
        return [entry[1] for entry in entries], [entry[0] for entry in entries]

    def load_adapter(self, name: str, folder: Path) -> None:
        self.call("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def unload_adapter(self, name: str) -> None:
        self.call("/unload_lora_adapter", {"lora_name": name})

    def load_weights(self, folder: Path) -> None:
        self.call("/update_weights_from_disk", {"model_path": str(folder)})

"""Inference servers over HTTP. Token ids go in and come out, and every sampling setting is sent."""

import asyncio
import json
import math
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from ...core.errors import RunError
from .sampler import Request

T = TypeVar("T")
Reply = tuple[list[int], list[float]]

TRIES, PAUSE_SECONDS = 3, 0.2
IDLE_SECONDS = 2  # Servers drop a connection after 5, and would lose a request that is sent on it just then.


class Unreachable(Exception):
    """The server is gone, or failed of itself. Another may still answer."""


class Server:
    """A thread-safe client of one server, with one thread for all its requests.

    `adapter` is the name of a loaded one, or None for the base. `context` is known from the first reply, if ever.
    """

    key_variable = ""
    context = math.inf

    def __init__(self, url: str, timeout: float) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._key = os.environ.get(self.key_variable, "").strip()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._session = self._start(self._open(timeout)).result()

    def close(self) -> None:
        self._start(self._shut()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def call(self, path: str, body: dict[str, Any] | None = None) -> str:
        """The text of the answer to a POST, or without `body` to a GET."""
        return self._start(self._call(path, body)).result()

    def generate(self, request: Request, adapter: str | None) -> Future[Reply]:
        """Ask for a reply. Cancelling the future hangs up, upon which the server stops working on it."""
        return self._start(_retried(partial(self._checked, request, adapter)))

    def _start(self, work: Coroutine[None, None, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _open(self, timeout: float) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=10),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            trust_env=False,  # A proxy for the internet cannot reach a cluster's own hosts.
        )

    async def _shut(self) -> None:
        unfinished = asyncio.all_tasks() - {asyncio.current_task()}
        for task in unfinished:
            task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
        await self._session.close()

    async def _call(self, path: str, body: dict[str, Any] | None = None) -> str:
        method = "GET" if body is None else "POST"
        try:
            async with self._session.request(method, self.url + path, json=body, allow_redirects=False) as response:
                said = (await response.read()).decode(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unreachable(f"{self.url}: {type(error).__name__}") from None
        if response.status < 300:
            return said
        said = said.replace(self._key or "\0", "<key>")
        fault = f"{self.url}{path} answered {response.status}: {said:.300}"
        raise Unreachable(fault) if response.status >= 500 else RunError(f"{fault}\nSee docs/scaling.md for its flags.")

    async def _checked(self, request: Request, adapter: str | None) -> Reply:
        with suppress(ValueError, LookupError, TypeError):
            most = request.max_new_tokens  # A caller may lower it meanwhile.
            ids, logprobs = await self._generate(request, adapter)
            if 0 < len(ids) == len(logprobs) <= most:
                return list(map(int, ids)), list(map(float, logprobs))
        raise RunError(f"{self.url} did not give token ids with their log-probs. It may be too old, or another kind.")

    async def _generate(self, request: Request, adapter: str | None) -> Reply:
        raise NotImplementedError

    def load_adapter(self, name: str, folder: Path) -> None:
        raise NotImplementedError

    def unload_adapter(self, name: str) -> None:
        raise NotImplementedError

    def load_weights(self, folder: Path) -> None:
        raise NotImplementedError


async def _retried(ask: Callable[[], Awaitable[T]]) -> T:
    for _ in range(TRIES - 1):
        with suppress(Unreachable):
            return await ask()
        await asyncio.sleep(PAUSE_SECONDS)
    return await ask()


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

    async def _generate(self, request: Request, adapter: str | None) -> Reply:
        if self._base is None:
            base = json.loads(await self._call("/v1/models"))["data"][0]  # Adapters are listed after it.
            self._base, self.context = base["id"], base.get("max_model_len") or math.inf
        body = {"model": adapter or self._base, "prompt": list(request.context), "max_tokens": request.max_new_tokens}
        body |= {"seed": request.seed, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        choice = json.loads(await self._call("/v1/completions", body | _sampling(request)))["choices"][0]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def score(self, ids: Sequence[int], model: str) -> Future[list[float]]:
        """Ask for the log-prob of each id but the first. They are at temperature 1, whatever the server's flags."""
        return self._start(_retried(partial(self._score, ids, model)))

    async def _score(self, ids: Sequence[int], model: str) -> list[float]:
        body = {"model": model, "prompt": list(ids), "max_tokens": 1, "temperature": 1.0, "prompt_logprobs": 0}
        with suppress(ValueError, LookupError, TypeError):
            entries = json.loads(await self._call("/v1/completions", body))["choices"][0]["prompt_logprobs"]
            return [float(entry[str(id_)]["logprob"]) for id_, entry in zip(ids[1:], entries[1:], strict=True)]
        raise RunError(f"{self.url} did not give a prompt's log-probs. It may be too old, or another kind than vLLM.")

    def load_adapter(self, name: str, folder: Path) -> None:
        self.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def unload_adapter(self, name: str) -> None:
        self.call("/v1/unload_lora_adapter", {"lora_name": name})

    def load_weights(self, folder: Path) -> None:
        self.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        self.call("/reset_prefix_cache", {})


class Sglang(Server):
    key_variable = "SGLANG_API_KEY"

    async def _generate(self, request: Request, adapter: str | None) -> Reply:
        # Its ignore_eos also turns off the stop ids.
        own = {"max_new_tokens": request.max_new_tokens, "ignore_eos": not request.decoding.stop_ids}
        body: dict[str, Any] = {"input_ids": list(request.context), "lora_path": adapter, "return_logprob": True}
        body["sampling_params"] = _sampling(request) | own | {"sampling_seed": request.seed % 2**31}
        entries = json.loads(await self._call("/generate", body))["meta_info"]["output_token_logprobs"]
        return [entry[1] for entry in entries], [entry[0] for entry in entries]

    def load_adapter(self, name: str, folder: Path) -> None:
        self.call("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def unload_adapter(self, name: str) -> None:
        self.call("/unload_lora_adapter", {"lora_name": name})

    def load_weights(self, folder: Path) -> None:
        self.call("/update_weights_from_disk", {"model_path": str(folder)})

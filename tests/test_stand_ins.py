"""The stand-ins refuse what the real servers refuse, so a wrong request cannot pass a test."""

import threading
from contextlib import contextmanager

import httpx
import hub_server
import pytest
import stock
from chat_server import KEY, ChatServer
from fake_vllm import FakeServer

HELLO = {"role": "user", "content": "Hello"}
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}
RESULT = {"role": "tool", "content": "2", "tool_call_id": "1"}


@contextmanager
def statuses(server, key=""):
    """Gives a function from a request to its status. Without a body it is a GET, and bytes go as they are."""

    def status(path, body=None):
        sent = {"content" if isinstance(body, bytes) else "json": body}
        return client.request("GET" if body is None else "POST", path, **sent).status_code

    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with server, httpx.Client(base_url=server.url, headers=headers, trust_env=False) as client:
        try:
            yield status
        finally:
            server.shutdown()


def started(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return server


def test_vllm(tiny_model):
    with statuses(started(FakeServer(tiny_model))) as status:
        path, good = "/v1/completions", {"model": "base", "prompt": [5], "max_tokens": 1}
        assert (status(path, good), status(path, good | {"novel": 1})) == (200, 200)
        assert (status("/generate", good), status(path), status("/v1/models", {})) == (404, 405, 405)
        assert (status(path, good | {"model": "absent"}), status(path, b"{"), status(path, {})) == (404, 400, 400)
        for bad in ({"prompt": []}, {"prompt": [10**6]}, {"max_tokens": 8192}, {"top_p": 0}, {"seed": 2**63}):
            assert status(path, good | bad) == 400, bad
        assert (status("/collective_rpc", {}), status("/collective_rpc", {"method": "absent"})) == (400, 500)


def test_sglang(tiny_model):
    with statuses(started(FakeServer(tiny_model, kind="sglang"))) as status:
        good = {"input_ids": [5], "sampling_params": {"max_new_tokens": 1}}
        assert (status("/generate", good), status("/v1/load_lora_adapter", {})) == (200, 404)
        for bad in ({"lora_path": "absent"}, {"sampling_params": {"max_tokens": 1}}, {"sampling_params": {"top_k": 0}}):
            assert status("/generate", good | bad) == 400, bad
        assert status("/update_weights_from_disk", {"model_path": "absent"}) == 400


@pytest.mark.parametrize(("kind", "prefix", "not_found"), [("vllm", "/v1", 404), ("sglang", "", 400)])
def test_an_adapter_must_exist_and_loads_and_unloads_once(tiny_model, tmp_path, kind, prefix, not_found):
    load, unload = f"{prefix}/load_lora_adapter", f"{prefix}/unload_lora_adapter"
    adapter = {"lora_name": "a", "lora_path": str(tmp_path)}
    with statuses(started(FakeServer(tiny_model, kind=kind))) as status:
        assert (status(load, {"lora_name": "a"}), status(load, adapter)) == (400, not_found)
        stock.make_adapter(tiny_model, tmp_path)
        assert [status(path, adapter) for path in (load, load, unload, unload)] == [200, 400, 200, not_found]


def test_chat_completions():
    with statuses(ChatServer(), KEY) as status:
        path, good = "/chat/completions", {"model": "big", "messages": [HELLO, CALL, RESULT]}
        assert (status(path, good), status("/completions", good), status(path)) == (200, 404, 405)
        assert (status(path, good | {"model": "absent"}), status(path, b"{")) == (404, 400)
        for messages in ([], [{"role": "user"}], [HELLO | {"role": "human"}], [HELLO, RESULT], [CALL, HELLO], [CALL]):
            assert status(path, good | {"messages": messages}) == 400, messages


def test_the_hub():
    with statuses(hub_server.Hub().start(), hub_server.TOKEN) as status:
        create, commit = "/api/repos/create", "/api/models/tester/a/commit/main"
        assert [status(create, body) for body in (b"{", {}, {"name": "a b"}, {"name": "a"})] == [400, 400, 400, 200]
        assert (status(create), status("/api/absent"), status("/api/models/tester/b")) == (404, 404, 404)
        assert status(commit, {"key": "deletedFile", "value": {"path": "absent"}}) == 404

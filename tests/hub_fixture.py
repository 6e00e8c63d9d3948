import socket
import time

import pytest
from hub_server import TOKEN, Hub
from huggingface_hub import constants, hf_api


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hub on loopback, which is the only one that this process and its children know, logged in."""
    server, cache, lookup = Hub().start(), tmp_path / "hf", socket.getaddrinfo
    variables = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}
    for name, value in (variables | {"HF_HOME": cache, "HF_HUB_CACHE": cache, "no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, str(value))
    read_at_import = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_TOKEN_PATH": str(cache / "token"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
    }
    for name, value in read_at_import.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # Made on first use, with the endpoint of that time.

    def only_the_server(host, port, *more, **options):
        assert host == server.server_address[0]  # An agent's gateway is there too.
        return lookup(host, port, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_server)
    monkeypatch.setattr(time, "sleep", lambda _, sleep=time.sleep: sleep(0.001))  # The client's waits between tries.
    yield server
    server.shutdown()
    server.server_close()

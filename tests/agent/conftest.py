import pytest
from phases.conftest import fork_server, forked_launchers, server  # noqa: F401
from tool_model import make_tool_model


@pytest.fixture(scope="session")
def tool_model(tmp_path_factory):
    return make_tool_model(tmp_path_factory.mktemp("models"))

"""Calls a hook of the project's build back end (PEP 517), and leaves its answer in a folder."""

import functools
import importlib
import json
import os
import sys
from pathlib import Path


def main() -> None:
    request = json.loads(os.environ.pop("BUILD_REQUEST"))
    folder = Path(request["folder"]).resolve()
    folder.mkdir()
    sys.path[:0] = map(os.path.abspath, request["path"])
    module, _, attributes = request["backend"].partition(":")
    backend = functools.reduce(getattr, filter(None, attributes.split(".")), importlib.import_module(module))
    if request["hook"] == "build_wheel":
        backend.build_wheel(str(folder))
    else:
        (folder / "requirements").write_text("\n".join(getattr(backend, request["hook"], list)()), "utf-8")

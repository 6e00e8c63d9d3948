"""Train language models with GRPO in environments. `__all__` is the public API; its names load on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .core.env import Context, Env, Split, Step, Task
    from .core.errors import RunError, UsageError
    from .core.messages import Message
    from .core.seeds import content_id
    from .inputs.rows import read_rows
    from .sandbox.base import Sandbox
    from .sandbox.choose import open_sandbox

_MODULES = {
    "Context": "core.env",
    "Env": "core.env",
    "Message": "core.messages",
    "RunError": "core.errors",
    "Sandbox": "sandbox.base",
    "Split": "core.env",
    "Step": "core.env",
    "Task": "core.env",
    "UsageError": "core.errors",
    "content_id": "core.seeds",
    "open_sandbox": "sandbox.choose",
    "read_rows": "inputs.rows",
}

__all__ = [
    "Context",
    "Env",
    "Message",
    "RunError",
    "Sandbox",
    "Split",
    "Step",
    "Task",
    "UsageError",
    "content_id",
    "open_sandbox",
    "read_rows",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'grpoctl' has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)

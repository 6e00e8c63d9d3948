"""Train language models with GRPO in environments. `__all__` is the public API; its names load on first use."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from .core.errors import refuse_windows as _refuse_windows

if TYPE_CHECKING:
    from .api.functions import check, collect, compare, doctor, dpo, evaluate, rescore, resume, sft, sweep, train
    from .api.serving import serve, serving
    from .api.watching import ui
    from .core.env import Context, Env, Step
    from .core.errors import RunError, UsageError
    from .core.images import Image
    from .core.messages import Message
    from .core.progress import Progress
    from .core.seeds import content_id
    from .core.task import Split, Task
    from .inputs.data.rows import read_rows
    from .inputs.data.tasks import prompt_of, read_tasks
    from .phases.inspection.showing import runs, show, sql
    from .phases.publishing.export import export
    from .phases.publishing.push import push
    from .phases.results.report import report
    from .phases.upkeep.cleanup import gc
    from .phases.upkeep.removal import rm
    from .phases.upkeep.renaming import rename
    from .rollout.agents.llm import LLM
    from .sandbox.base import Sandbox
    from .sandbox.choose import open_sandbox

# Huge pages for torch's large tensors, whose page faults are otherwise a sixth of an update on a CPU. Torch reads this
# at its first allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

_MODULES = {
    "Context": "core.env",
    "Env": "core.env",
    "Image": "core.images",
    "LLM": "rollout.agents.llm",
    "Message": "core.messages",
    "Progress": "core.progress",
    "RunError": "core.errors",
    "Sandbox": "sandbox.base",
    "Split": "core.task",
    "Step": "core.env",
    "Task": "core.task",
    "UsageError": "core.errors",
    "check": "api.functions",
    "collect": "api.functions",
    "compare": "api.functions",
    "content_id": "core.seeds",
    "doctor": "api.functions",
    "dpo": "api.functions",
    "evaluate": "api.functions",
    "export": "phases.publishing.export",
    "gc": "phases.upkeep.cleanup",
    "open_sandbox": "sandbox.choose",
    "prompt_of": "inputs.data.tasks",
    "push": "phases.publishing.push",
    "read_rows": "inputs.data.rows",
    "read_tasks": "inputs.data.tasks",
    "rename": "phases.upkeep.renaming",
    "report": "phases.results.report",
    "rescore": "api.functions",
    "resume": "api.functions",
    "rm": "phases.upkeep.removal",
    "runs": "phases.inspection.showing",
    "serve": "api.serving",
    "serving": "api.serving",
    "sft": "api.functions",
    "show": "phases.inspection.showing",
    "sql": "phases.inspection.showing",
    "sweep": "api.functions",
    "train": "api.functions",
    "ui": "api.watching",
}

__all__ = [
    "LLM",
    "Context",
    "Env",
    "Image",
    "Message",
    "Progress",
    "RunError",
    "Sandbox",
    "Split",
    "Step",
    "Task",
    "UsageError",
    "check",
    "collect",
    "compare",
    "content_id",
    "doctor",
    "dpo",
    "evaluate",
    "export",
    "gc",
    "open_sandbox",
    "prompt_of",
    "push",
    "read_rows",
    "read_tasks",
    "rename",
    "report",
    "rescore",
    "resume",
    "rm",
    "runs",
    "serve",
    "serving",
    "sft",
    "show",
    "sql",
    "sweep",
    "train",
    "ui",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'grpoctl' has no attribute {name!r}")
    if not _MODULES[name].startswith("core."):  # So that the error can be caught by its name.
        _refuse_windows()
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)

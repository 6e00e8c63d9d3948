"""The conditions under which a run's episodes were played and scored, to tell whether two runs' are alike."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...core.scrubbing import scrubbed
from ...core.secret_settings import comparable
from ...core.seeds import content_id
from ...core.settings import RolloutSettings
from ...core.task import Task
from ...inputs.code.plugins import parse_reward
from ...registry.home import Home, to_json
from ...registry.legacy import describe
from ...registry.runs import TRAINING_KINDS, Run
from ...rollout.endpoint import api_model
from ...rollout.grading.success import Threshold
from .provenance import of_a_reward
from .references import played_in

Conditions = dict[str, object]
JUDGING = ("mode", "combine", "weight", "rubric", "columns", "extra_body")
PROMPTING = ("system", "chat_template_kwargs", "prefill", "stop")
TRUNCATION = ("top_p", "top_k", "min_p")


@dataclass(frozen=True)
class Code:
    """Identifies code: a user's by its hash, wherever it lies, and what is installed by its name."""

    identity: str
    shown: str = field(compare=False)

    def __str__(self) -> str:
        return self.shown


def _code(spec: str, hashed: str | None) -> Code:
    if not hashed:
        return Code(spec, spec)
    return Code(f"{hashed}:{spec.rpartition(':')[2]}", f"{spec.rpartition('/')[2]} ({hashed[:8]})")


def _rollout(run: Run) -> dict[str, Any]:
    """A run's `rollout` settings. Those that its release did not have are at their defaults."""
    rollout = RolloutSettings().model_dump() | run.settings["rollout"]
    return {**rollout, "stop": sorted(set(rollout["stop"]))}


def reward_conditions(run: Run) -> Conditions:
    settings, hashes = comparable(run.settings), run.hashes
    rewards = [parse_reward(spec) for spec in settings["reward"]["functions"]]
    code = {f"reward_code:{reward.name}": reward.target for reward in rewards}
    return {
        describe("env_code"): _code(settings["env"]["name"], hashes.get("env_code")),
        describe("agent_code"): _code(settings["env"].get("agent") or "", hashes.get("agent_code")),
        "env.agent_command": settings["env"].get("agent_command"),
        "env.args": settings["env"]["args"],
        **_tool_conditions(run),
        "rewards": {reward.name: reward.weight for reward in rewards},
        "reward.args": settings["reward"]["args"],
        "judge": settings["judge"]["model"],
        **({f"judge.{key}": settings["judge"][key] for key in JUDGING} if settings["judge"]["model"] else {}),
        **{describe(key): value[:8] for key, value in hashes.items() if of_a_reward(key) or key == "env_imports"},
        **{describe(key): _code(target, hashes.get(key)) for key, target in code.items()},
    }


def _tool_conditions(run: Run) -> Conditions:
    """Code counts by its hash, and a server by the tools that it listed: it may have moved to another address."""
    names = [spec.rpartition(":")[2] for spec in run.settings["env"].get("tools", [])]
    hashes = {"tool_code": run.hashes.get("tool_code"), "tools": run.provenance.get("pins", {}).get("tools")}
    return {
        "env.tools": names,
        "the number of MCP servers": len(run.settings["env"].get("mcp", [])),
        **{describe(key): value[:8] for key, value in hashes.items() if value},
    }


def success_rule(run: Run) -> str:
    rule = run.settings["reward"].get("success")
    return str(Threshold.parse(rule)) if rule else "unset"


def sampling_conditions(run: Run) -> Conditions:
    """How a `collect`, or another run's evaluation, sampled. What cannot matter, as top-p to greedy, is left out."""
    rollout = _rollout(run)
    keys = ["max_turns", "system", "stop"]
    if rollout["policy"] and not api_model(rollout["policy"]):
        return {key: rollout[key] for key in keys}
    temperature = run.settings["rollout" if run.played_as == "collect" else "eval"]["temperature"]
    keys += ["max_new_tokens", "max_context", "ignore_eos", *PROMPTING, *(TRUNCATION if temperature else ())]
    return {"temperature": temperature, **{key: rollout[key] for key in keys}, **_processing(run)}


def _processing(run: Run) -> Conditions:
    return {"model.processor_kwargs": run.settings["model"].get("processor_kwargs", {})}


def start_conditions(run: Run) -> Conditions:
    """The policy that a run starts from, and how its `rollout` settings sample it."""
    rollout = _rollout(run)
    return {
        **{describe(key): run.hashes.get(key) for key in ("start_adapter", "model_folder", "chat_template_file")},
        **{f"model.{key}": run.settings["model"][key] for key in ("name", "revision", "load_in_4bit")},
        **{key: rollout[key] for key in ("temperature", *TRUNCATION, *PROMPTING)},
        **_processing(run),
    }


def policy_of(home: Home, run: Run, step: int) -> Conditions:
    """Who played the run's episodes of a step."""
    run = played_in(home, run)
    model, script = run.settings["model"], run.settings["rollout"]["policy"]
    if script:
        api = {key: run.settings["api"][key] for key in ("base_url", "extra_body")} if api_model(script) else {}
        imports = {key: value for key, value in run.hashes.items() if key == "policy_imports"}
        return {"policy": _code(script, run.hashes.get("policy_code")), **imports, **api}
    weights = f"{run.name}@{step}" if step and run.kind in TRAINING_KINDS else model["adapter"]
    return {
        # A folder counts by its content.
        "weights": run.hashes.get("start_adapter") if "/" in (weights or "") else weights,
        "model": run.hashes.get("model_folder", model["name"]),
        "template": run.hashes.get("chat_template_file"),
        **{key: model[key] for key in ("revision", "dtype", "load_in_4bit")},
    }


def cut_short(run: Run) -> str | None:
    """The run that stopped within the pass whose episodes this one holds. Each step of training is a fair sample."""
    unfinished = run.status != "done" and run.played_as not in TRAINING_KINDS
    return run.provenance.get("cut_short") or (run.name if unfinished else None)


def differences(a: Mapping[str, object], b: Mapping[str, object]) -> str:
    """Say which of the conditions that both have differ. Empty where none does."""
    return "; ".join(f"{key} is {a[key]} against {b[key]}" for key in a if key in b and a[key] != b[key])


def changed_tasks(a: Iterable[Task], b: Iterable[Task]) -> str:
    """Say which shared tasks differ, if any: a task keeps its id when only its reference answer is edited."""
    first, second = ({t.id: content_id(json.loads(to_json(scrubbed(dict(t.data))))) for t in tasks} for tasks in (a, b))
    changed = [name for name in first if second.get(name, first[name]) != first[name]]
    return f"the columns of {len(changed)} task(s) differ, such as {changed[0]}" if changed else ""

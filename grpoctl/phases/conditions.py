"""The conditions under which a run's episodes were played and scored, to tell whether two runs' are alike."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ..core.seeds import content_id
from ..core.settings import RolloutSettings
from ..core.task import Task
from ..inputs.plugins import parse_reward
from ..registry.home import to_json
from ..registry.runs import Run
from ..rollout.endpoint import api_model

Conditions = dict[str, object]
JUDGING = ("mode", "combine", "weight", "rubric", "columns", "extra_body")
PROMPTING = ("system", "chat_template_kwargs", "prefill", "stop")
TRUNCATION = ("top_p", "top_k", "min_p")


def rollout_of(run: Run) -> dict[str, Any]:
    """A run's `rollout` settings. Those that its release did not have are at their defaults."""
    rollout = RolloutSettings().model_dump() | run.settings["rollout"]
    return {**rollout, "stop": sorted(set(rollout["stop"]))}


def reward_conditions(run: Run) -> Conditions:
    """A user's code counts by its content, not by where it lies."""
    settings, hashes = run.settings, run.hashes
    rewards = [parse_reward(spec) for spec in settings["reward"]["functions"]]
    return {
        "environment": settings["env"]["name"].rpartition(":")[2],
        "env.args": settings["env"]["args"],
        "rewards": {reward.name: reward.weight for reward in rewards},
        "reward.args": settings["reward"]["args"],
        "judge": settings["judge"]["model"],
        **({f"judge.{key}": settings["judge"][key] for key in JUDGING} if settings["judge"]["model"] else {}),
        **{name: value[:8] for name, value in hashes.items() if "environment" in name or "reward" in name},
    }


def sampling_conditions(run: Run) -> Conditions:
    """Of a `collect`, or of any other run's evaluation. What cannot matter, as top-p to greedy, is left out."""
    rollout = rollout_of(run)
    keys = ["max_turns", "system", "stop"]
    if rollout["policy"] and not api_model(rollout["policy"]):
        return {key: rollout[key] for key in keys}
    temperature = run.settings["rollout" if run.played_as == "collect" else "eval"]["temperature"]
    keys += ["max_new_tokens", "max_context", "ignore_eos", *PROMPTING, *(TRUNCATION if temperature else ())]
    return {"temperature": temperature, **{key: rollout[key] for key in keys}}


def differences(a: Mapping[str, object], b: Mapping[str, object]) -> str:
    """Empty where they agree on every condition that both have."""
    return "; ".join(f"{key} is {a[key]} against {b[key]}" for key in a if key in b and a[key] != b[key])


def changed_tasks(a: Iterable[Task], b: Iterable[Task]) -> str:
    """A task keeps its id when only its reference answer is edited. Empty where no shared task differs."""
    first, second = ({t.id: content_id(json.loads(to_json(dict(t.data)))) for t in tasks} for tasks in (a, b))
    changed = [name for name in first if second.get(name, first[name]) != first[name]]
    return f"the columns of {len(changed)} task(s) differ, such as {changed[0]}" if changed else ""

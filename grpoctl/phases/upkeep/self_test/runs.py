"""Whole training runs: their speed and memory, a lag, and a resume."""

import json
import math
import random
import string
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import load_file

from ....core.env import Env, Step
from ....core.layers import changed
from ....core.messages import Message
from ....core.progress import Progress
from ....core.settings import Settings
from ....core.task import Split, Task
from ....inputs.code.objects import object_spec, providing
from ....models.devices.room import free_memory
from ....models.memory import estimate
from ....registry.home import open_home
from ....registry.metrics import read_metrics
from ....session.settings.configuration import Asked
from ... import running
from .checks import Case, Outcome, gb
from .gaps import judged, relative_gap
from .messages import drops
from .random_models import config_of, folder_of, free_device, model_settings, on_a_model

STEPS, GROUP, RATE = 3, 8, 2e-4
TEMPLATE_TOKENS = 19
ENV = object_spec("env", "Noise")
ABOVE_ESTIMATE = 1.25  # More would use up the margin that micro-batches are sized with.
RESUME_GAP = 0.02  # A GPU adds in any order, and Adam magnifies that where a gradient is near 0.

Metrics = Mapping[str, list[float]]


@dataclass(frozen=True)
class Workload:
    """A step's groups, and the tokens of each prompt and reply."""

    groups: int
    prompt: int
    reply: int

    @property
    def sampled(self) -> int:
        return self.groups * GROUP * self.reply

    def prompts(self) -> list[str]:
        letters, stream = self.prompt - TEMPLATE_TOKENS, random.Random(0)
        return ["".join(stream.choices(string.ascii_letters, k=letters)) for _ in range(self.groups * STEPS)]


BRIEF = Workload(2, 32, 8)


def timed_workload(case: Case) -> Workload:
    """It fills one micro-batch of the usual size, as the estimate of memory assumes."""
    return Workload(4, 32, 16) if case.device == "cpu" else Workload(8, 256, 96)


def trl_result(case: Case) -> Path:
    return folder_of(case) / f"trl-{case.dtype}.json"


def noise(reply: object) -> float:
    """A reward that never ties."""
    return random.Random(str(reply)).random()


class Noise(Env):
    def __init__(self, prompts: list[str]) -> None:
        self._prompts = prompts

    def tasks(self, split: Split) -> list[Task]:
        return [Task(f"{split}{place}", {"text": text}) for place, text in enumerate(self._prompts)]

    def reset(self, task: Task) -> list[Message]:
        return [Message("user", task.data["text"])]

    def step(self, reply: Message) -> Step:
        return Step(reward=noise(reply.content), done=True)


@on_a_model
def speed(case: Case, compiled: bool) -> Outcome:
    work = timed_workload(case)
    layer = _layer(case, work, compiled)
    free = free_memory(torch.device(case.device))
    estimated = estimate(config_of(case.shape), changed(Settings(), layer), work.prompt + work.reply, free).peak
    if case.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        left_over = torch.cuda.memory_allocated()  # By earlier checks.
    metrics = _metrics(_train(layer))
    outcome = _trained(case, metrics)
    rate = work.sampled / min(metrics["step_seconds"][1:])  # The first step compiles.
    figures = {"tokens_per_second": rate, "sampling_tokens_per_second": work.sampled / min(metrics["rollout_seconds"])}
    detail = f"{rate:,.0f} tokens a second"
    if trl_result(case).exists():
        figures["ratio_to_trl"] = rate / json.loads(trl_result(case).read_text())
        detail += f", {figures['ratio_to_trl']:.2f} times TRL's"
    if case.device == "cuda":
        peak = torch.cuda.max_memory_allocated() - left_over
        figures |= {"peak_bytes": peak, "reserved_bytes": torch.cuda.max_memory_reserved()}
        detail += f"; peak {gb(peak)}, {peak / estimated:.0%} of the estimated {gb(estimated)}"
        outcome = replace(outcome, status="problem") if peak > ABOVE_ESTIMATE * estimated else outcome
    else:
        figures["process_bytes"] = psutil.Process().memory_info().rss
        detail += f"; estimated {gb(estimated)}, but only CUDA counts a peak"
    figures |= {"estimated_bytes": estimated, **outcome.figures}
    return replace(outcome, detail=f"{detail}; {outcome.detail}", figures=figures)


@on_a_model
def lagging(case: Case, compiled: bool) -> Outcome:
    metrics = _metrics(_train(_layer(case, BRIEF, compiled) | {"train.lag": 1}))
    outcome = _trained(case, metrics)
    if not min(metrics.get("lag_gap", [0])) > 0:
        return replace(outcome, status="problem", detail="No step was played by older weights.")
    return replace(outcome, figures=outcome.figures | {"lag_gaps": metrics["lag_gap"]})


@on_a_model
def resuming(case: Case, lag: int) -> Outcome:
    """A run that is stopped after its second update, and goes on from its first, must end as an unbroken one."""
    layer = _layer(case, BRIEF, compiled=False) | {"train.lag": lag, "checkpoint.save_steps": 1}
    unbroken = _train(layer)
    free_device(case)
    resumed = _train(layer, stop_at=2)
    free_device(case)
    with open_home() as home, providing({ENV: Noise}):
        running.resume(home, resumed, None, {}, None)
        last = f"checkpoints/step-{STEPS}/adapter_model.safetensors"
        gap = relative_gap(*(load_file(home.folder(run) / last) for run in (resumed, unbroken)))
    detail = f"its adapter is {gap:.2g} from an unbroken run's (limit {RESUME_GAP})"
    return Outcome("ok" if gap <= RESUME_GAP else "problem", detail, {"adapter_gap": gap})


def _layer(case: Case, work: Workload, compiled: bool) -> dict[str, Any]:
    return {
        **{f"model.{key}": value for key, value in model_settings(case).model_dump(exclude_unset=True).items()},
        "env.name": ENV,
        "env.args.prompts": work.prompts(),
        "data.holdout": 0,
        "sampler.kind": "local",
        "sampler.compile": compiled,
        "rollout.num_generations": GROUP,
        "rollout.max_new_tokens": work.reply,
        "rollout.ignore_eos": True,
        "train.steps": STEPS,
        "train.groups_per_step": work.groups,
        "train.learning_rate": RATE,
    }


class Stopped(KeyboardInterrupt):
    """As by Ctrl-C."""


def _train(layer: Mapping[str, Any], stop_at: int | None = None) -> str:
    """Give the name of a new run."""

    def watch(progress: Progress) -> None:
        if progress.stage == "Training" and progress.done == stop_at:
            raise Stopped

    name = f"run-{uuid.uuid4().hex[:8]}"
    with open_home(create=True) as home, providing({ENV: Noise}), suppress(Stopped):
        running.start(home, "train", name, Asked(layer, None, ""), watch)
        assert stop_at is None, "The run was never stopped."
    return name


def _metrics(run: str) -> Metrics:
    with open_home() as home:
        return {name: [value for _, value in steps] for name, steps in read_metrics(home, run).items()}


def _trained(case: Case, metrics: Metrics) -> Outcome:
    """Judge a run by its updates, and by its sampler's log-probs, which would show stale weights too."""
    norms = metrics["grad_norm"]
    if len(norms) != STEPS or not 0 < norms[-1] < math.inf:
        return Outcome("problem", f"The gradient's norms in {STEPS} steps were {norms}.", {"gradient_norms": norms})
    outcome = judged(case, {"logprob_gap": max(metrics["sampler_gap"])})
    if drops() and not outcome.failed:  # Its figures still hold, for the slower path.
        outcome = replace(outcome, status="dropped", detail=f"{outcome.detail}. {' '.join(drops())}")
    return replace(outcome, figures=outcome.figures | {"gradient_norms": norms})

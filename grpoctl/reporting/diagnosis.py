"""The ways in which a run goes wrong, one rule for each. docs/results.md#diagnosis names them."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from ..core.episode import TAMPERING_KEYS, Episode
from ..core.mixture import about_source
from .falls import lasting_fall
from .symptoms import Symptoms, windows

LITTLE_SIGNAL = 0.1
FEWEST_GROUPS = 4
LOW_ENTROPY = 0.1
RISING_KL, HIGH_KL = 0.25, 1.0
MANY_CUT_OFF = 1 / 3
MANY_FAILED = 0.1
LONGER = 1.5
NO_GAIN = 0.05
WIDE_GAP = 0.05
SMALL_SCALE, SCALED_STEPS = 0.25, 3
NEAR_SOURCE, NEARER = 0.05, 0.9

LIMITS = {
    "max_tokens": ("tokens", "rollout.max_new_tokens"),
    "max_turns": ("turns", "rollout.max_turns"),
    "timeout": ("time", "rollout.episode_timeout"),
}


@dataclass(frozen=True)
class Finding:
    name: str
    evidence: str
    cure: str
    source: str | None = None


def diagnose(run: Symptoms, sources: Sequence[Symptoms] = ()) -> list[Finding]:
    """In a mixture, what concerns tasks and rewards is judged for each of its `sources`, so that none hides another."""
    rules = (
        failed_episodes,
        unscored_episodes,
        tampering,
        sampler_out_of_step,
        collapse,
        rate_too_high,
        source_falling,
        no_signal,
        no_nearer_to_the_source,
        cut_off_episodes,
        collapsing_entropy,
        rising_kl,
        validation_falling,
        length_growing,
    )
    of_the_policy = {sampler_out_of_step, rate_too_high, no_nearer_to_the_source, collapsing_entropy, rising_kl}
    of_the_policy |= {collapse} if collapse(run) else set()
    found = []
    for rule in rules:
        for part in sources if sources and rule not in of_the_policy else [run]:
            # The cures of these would not undo a collapse.
            explained = rule in (no_signal, collapsing_entropy, source_falling) and (collapse(run) or collapse(part))
            if not explained and (finding := rule(part)):
                found.append(replace(finding, evidence=about_source(part.source, finding.evidence), source=part.source))
    return found


def collapse(run: Symptoms) -> Finding | None:
    if not (fall := lasting_fall(run)):
        return None
    step = max(1, fall.last_good - (run.setting("train.lag") or 0))
    before = f"{run.name}@{max((saved for saved in run.checkpoints if saved < step), default=0)}"
    guard = "" if run.setting("train.guard") else ", and set train.guard to true"
    return Finding(
        "collapse",
        f"After the update of step {step}, reward fell from {fall.before:.3g} to {fall.after:.3g} and has not come "
        f"back. The checkpoint before it is {before}.",
        f"Train again from there (--adapter {before}) with a lower {_now(run, 'train.learning_rate')}{guard}.",
    )


def rate_too_high(run: Symptoms) -> Finding | None:
    """The guard absorbs such a rate, but pays for it in checks, and sees only a sample of each update's harm."""
    scales = [scale for _, scale in sorted(run.metrics.get("step_scale", {}).items())][-SCALED_STEPS:]
    if len(scales) < SCALED_STEPS or max(scales) > SMALL_SCALE:
        return None
    return Finding(
        "rate too high",
        f"The guard kept at most 1/{1 / max(scales):.0f} of each of the last {SCALED_STEPS} updates (step_scale).",
        f"Lower {_now(run, 'train.learning_rate')} to {run.setting('train.learning_rate') * min(scales):.2g}.",
    )


def no_signal(run: Symptoms) -> Finding | None:
    if run.kind == "train" and not run.warming_up and run.distill_share < 1:
        early, _, recent = windows(run.steps)
        useful, groups = _groups_in_steps(run, recent)
        if run.solved and _groups_in_steps(run, early)[0]:
            return None
    elif run.kind == "collect" and not run.setting("rollout.policy"):
        useful, groups = _groups_in_sample(run.recent)
    else:
        return None
    if groups < FEWEST_GROUPS or useful > LITTLE_SIGNAL * groups:
        return None
    ties = (
        "Only distillation teaches where a group ties." if run.distill_share else "A group that ties teaches nothing."
    )
    evidence = f"{useful} of {groups} groups {_where(run)} have rewards that differ. {ties}"
    if run.solved:
        return Finding("no signal", evidence, "The tasks are too easy. Use harder ones: data.path or env.args.")
    cure = (
        f"Raise {_now(run, 'rollout.temperature')} or {_now(run, 'rollout.num_generations')}, give partial credit in "
        "reward.functions, set teacher.policy, or warm-start with `grpoctl sft`."
    )
    return Finding("no signal", evidence, cure)


def no_nearer_to_the_source(run: Symptoms) -> Finding | None:
    kl = run.trend("distill/kl")
    if not kl or run.solved or kl.recent < max(NEAR_SOURCE, NEARER * kl.early):
        return None
    return Finding(
        "no nearer to the source",
        f"KL from the model of --distill-from went from {kl.early:.2g} to {kl.recent:.2g} a token.",
        f"{'Lower' if kl.recent > kl.early / NEARER else 'Raise'} {_now(run, 'train.learning_rate')}, or raise "
        f"{_now(run, 'distill.weight' if run.distill_share < 1 else 'train.groups_per_step')}.",
    )


def collapsing_entropy(run: Symptoms) -> Finding | None:
    entropy = run.trend("entropy") if run.distill_share < 1 else None  # Else it is the source's to decide.
    if not entropy or run.solved or entropy.recent >= min(LOW_ENTROPY, entropy.early / 4):
        return None
    return Finding(
        "collapsing entropy",
        f"Entropy fell from {entropy.early:.2g} to {entropy.recent:.2g} a token, and the tasks are not solved.",
        f"Lower {_now(run, 'train.learning_rate')}, or raise {_now(run, 'grpo.beta')} "
        f"or {_now(run, 'rollout.temperature')}.",
    )


def rising_kl(run: Symptoms) -> Finding | None:
    kl = run.trend("kl", median)  # One unlikely token can make a step's estimate ten times the usual.
    if not kl or run.solved or kl.recent < 2 * kl.early:
        return None
    if kl.recent < min(HIGH_KL, max(RISING_KL, 1.5 * kl.middle)):
        return None
    return Finding(
        "rising KL",
        f"KL from the starting policy went from {kl.early:.2g} through {kl.middle:.2g} to {kl.recent:.2g} a token, "
        "and the tasks are not solved.",
        f"Raise {_now(run, 'grpo.beta')}, or lower {_now(run, 'train.learning_rate')}.",
    )


def cut_off_episodes(run: Symptoms) -> Finding | None:
    cut = Counter(e.outcome for e in run.recent if e.outcome in LIMITS and not e.success)
    if run.warming_up or run.setting("rollout.ignore_eos") or not cut or cut.total() < MANY_CUT_OFF * len(run.recent):
        return None
    outcome, count = cut.most_common(1)[0]
    what, key = LIMITS[outcome]
    share = "all" if count == cut.total() else count
    return Finding(
        "cut-off episodes",
        f"{_count(run, cut.total())} were cut off without success; {share} of them ran out of {what}.",
        f"Raise {_now(run, key)}" + (", and rollout.max_context if it is set." if outcome == "max_tokens" else "."),
    )


def failed_episodes(run: Symptoms) -> Finding | None:
    errors = Counter(last_line(episode.error) for episode in run.recent if episode.outcome == "error")
    if not errors or errors.total() < MANY_FAILED * len(run.recent):
        return None
    return Finding(
        "failed episodes",
        f"{_count(run, errors.total())} failed and have no reward. Most often: {errors.most_common(1)[0][0]}",
        f"Mend the cause, which `grpoctl show RUN --errors` prints. If it comes and goes, raise "
        f"{_now(run, 'rollout.retries')}; if it is slowness, rollout.turn_timeout or reward.timeout.",
    )


def unscored_episodes(run: Symptoms) -> Finding | None:
    count = sum(episode.unscored for episode in run.recent)
    rewardless = run.distill_share == 1 and not (run.setting("reward.functions") or run.setting("judge.model"))
    if rewardless or not count or count < MANY_FAILED * len(run.recent):
        return None
    fate = "learn only by distillation" if run.distill_share else "are not trained on"
    return Finding(
        "unscored episodes",
        f"{_count(run, count)} got None from every reward function. They are in no mean, and {fate}.",
        "Have reward.functions return 0 for a wrong answer, and None only for a task that they do not apply to.",
    )


def source_falling(run: Symptoms) -> Finding | None:
    val = run.metrics.get("val/reward", {})
    if not run.source or 0 not in val or not _fell(run, 0, last := max(val)):
        return None
    return Finding(
        "source falling",
        f"Its validation reward fell from {val[0]:.3g} at the start to {val[last]:.3g} at step {last}.",
        f"Raise mix.{run.source}.weight or {_now(run, 'grpo.beta')}, or lower {_now(run, 'train.learning_rate')}.",
    )


def _fell(run: Symptoms, first: int, last: int) -> bool:
    """Whether validation fell between two steps by more than their intervals allow."""
    val, low, high = run.metrics["val/reward"], run.mean("val/ci_low", [first]), run.mean("val/ci_high", [last])
    if low is None or high is None:
        return False
    return val[first] - val[last] > math.hypot(val[first] - low, high - val[last])


def validation_falling(run: Symptoms) -> Finding | None:
    val = run.metrics.get("val/reward", {})
    if not val or not run.steps:
        return None
    best, last = max(val, key=lambda step: val[step]), max(val)
    if not _fell(run, best, last):
        return None
    early, _, late = windows([step for step in run.steps if best <= step <= last])
    before, after = (run.mean(run.unbiased("reward"), steps) for steps in (early, late))
    lowest, highest = run.reward_range
    if before is None or after is None or after - before <= NO_GAIN * (highest - lowest):
        return None
    return Finding(
        "validation falling",
        f"From step {best} to {last}, training reward rose from {before:.3g} to {after:.3g} "
        f"while validation fell from {val[best]:.3g} to {val[last]:.3g}.",
        f"Train on more varied tasks (data.path), lower {_now(run, 'train.steps')}, or raise {_now(run, 'grpo.beta')}.",
    )


def length_growing(run: Symptoms) -> Finding | None:
    length, success, reward = (run.trend(run.unbiased(name)) for name in ("reply_tokens", "success", "reward"))
    progress, (lowest, highest) = success or reward, (0.0, 1.0) if success else run.reward_range
    if not length or not progress or length.recent <= LONGER * length.early:
        return None
    if progress.recent - progress.early > NO_GAIN * (highest - lowest):
        return None
    return Finding(
        "length growing",
        f"Episodes grew from {length.early:.0f} to {length.recent:.0f} reply tokens, while "
        f"{'success' if success else 'reward'} went from {progress.early:.2g} to {progress.recent:.2g}.",
        f"Add a length penalty to reward.functions, or lower {_now(run, 'rollout.max_new_tokens')}."
        + (" Set grpo.loss_type to dr_grpo." if run.setting("grpo.loss_type") == "grpo" else ""),
    )


def sampler_out_of_step(run: Symptoms) -> Finding | None:
    gap = run.mean("sampler_gap", windows(sorted(run.metrics.get("sampler_gap", {})))[2])
    if gap is None or gap <= WIDE_GAP:
        return None
    if run.setting("lora.dropout"):
        cure = f"Set {_now(run, 'lora.dropout')} to 0"
    elif run.setting("sampler.kind") != "local" and (run.setting("rollout.top_k") or run.setting("rollout.top_p") != 1):
        cure = "Set rollout.top_p to 1 and rollout.top_k to 0, as a server's log-probs come after both"
    elif (run.setting("sampler.kind"), run.setting("model.dtype")) != ("local", "fp32"):
        cure = f"Set {_now(run, 'sampler.kind')} to local and {_now(run, 'model.dtype')} to fp32"
    else:
        cure = "Set model.share_prefixes to false"
    return Finding(
        "sampler out of step",
        f"The sampler's log-probs differ from the learner's by {gap:.2g} a token (sampler_gap), more than rounding.",
        f"{cure}, or correct for the gap with {_now(run, 'grpo.importance_sampling_cap')}, such as 2.",
    )


def tampering(run: Symptoms) -> Finding | None:
    sample = [*run.early, *run.recent]
    flagged = [(episode, flags) for episode in sample if (flags := tampering_flags(episode.info))]
    if not flagged:
        return None
    episode, flags = flagged[-1]
    return Finding(
        "tampering with tests",
        f"{len(flagged)} of {len(sample)} episodes looked at were flagged, such as on task {episode.task.id}: "
        f"{last_line(flags[0])}",
        "Make sure with `grpoctl check` that it does not pay, and add a penalty for it to reward.functions.",
    )


def tampering_flags(info: Mapping[str, Any]) -> list[str]:
    """What an environment says that the policy did to its tests."""
    values = [info[key] for key in TAMPERING_KEYS if info.get(key)]
    return [str(flag) for value in values for flag in (value if isinstance(value, list) else [value])]


def _groups_in_steps(run: Symptoms, steps: Sequence[int]) -> tuple[int, int]:
    useful, groups = (run.metrics.get(name, {}) for name in ("groups_with_signal", "groups"))
    return round(sum(useful.get(step, 0) for step in steps)), round(sum(groups.get(step, 0) for step in steps))


def _groups_in_sample(episodes: Sequence[Episode]) -> tuple[int, int]:
    rewards = defaultdict(list)
    for episode in episodes:
        if episode.reward is not None:
            rewards[episode.task.id].append(episode.reward)
    groups = [group for group in rewards.values() if len(group) > 1]
    return sum(not math.isclose(min(group), max(group), abs_tol=1e-9) for group in groups), len(groups)


def _where(run: Symptoms) -> str:
    steps = windows(run.steps)[2]
    if not steps:
        return "looked at"
    return f"in step {steps[0]}" if len(steps) == 1 else f"in steps {steps[0]} to {steps[-1]}"


def _count(run: Symptoms, count: int) -> str:
    return f"{count} of {len(run.recent)} episodes {_where(run)}"


def _now(run: Symptoms, key: str) -> str:
    value, key = run.setting(key), run.key(key)
    return key if value is None else f"{key} (now {value:g})" if isinstance(value, float) else f"{key} (now {value})"


def last_line(text: str | None) -> str:
    return ((text or "").strip().splitlines() or ["no message"])[-1][:200]

"""`check`: auditing an environment and its rewards before any training. It loads no weights and makes no run."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import TYPE_CHECKING

from ...core.episode import Episode
from ...core.errors import UsageError
from ...core.images import decoded
from ...core.layers import changed
from ...core.messages import Message
from ...core.mixture import about_source, naming, sources_of
from ...core.scrubbing import scrubbed, scrubbed_error
from ...core.secret_settings import hidden
from ...core.seeds import content_id
from ...core.settings import Settings
from ...core.task import SPLITS, Split, Task
from ...registry.home import Home
from ...session.data.picking import pick, picks_of
from ...session.environment import fits, open_environment
from ...session.probing import CHEAT, Prober
from ...session.session import Result
from ...session.settings.configuration import Asked, configure
from ...session.settings.secrets import with_secrets
from ...session.weights import open_chat
from .leaks import find_leaks

if TYPE_CHECKING:
    from ...rollout.chat import Chat

TOLERANCE = 1e-9
Prompts = Mapping[Split, list[tuple[Task, Sequence[Message]]]]


def check(home: Home, asked: Asked, tasks: int) -> Result:
    """For a mixture, `by_source` has each source's own result, and the problems and notes are those of all."""
    settings, _ = configure(home, "check", asked)
    results = {}
    for name, own in sources_of(settings).items():
        if picks := picks_of(settings, name):
            with naming(name):
                results[name] = _checked(home, own.model_copy(update={"rollout": picks}), tasks)
    if None in results:
        return results[None]
    remarks = {
        key: [about_source(name, text) for name, result in results.items() for text in result[key]]
        for key in ("problems", "notes")
    }
    return {"passed": not remarks["problems"], "env": "+".join(settings.mix), "by_source": results, **remarks}


def _checked(home: Home, chosen: Settings, tasks: int) -> Result:
    from ...models.base import describe_base

    chosen = changed(chosen, {"data.use_splits": True})
    # The same check has the same owner, so running it again clears up after a kill.
    owner = content_id(str(home.cache), hidden(chosen.model_dump())[0])
    chosen = with_secrets(chosen, "check")
    with open_environment(chosen, owner, home) as environment:
        environment.require_reward()
        environment.announce_columns()
        everything = {split: environment.playable(environment.tasks(split), None) for split in SPLITS}
        explicit = chosen.rollout.split or chosen.rollout.seeds or chosen.rollout.task_ids
        splits = [chosen.rollout.split or "train"] if explicit else SPLITS
        chat = open_chat(describe_base(chosen.model), chosen.rollout)
        known = {split: list(zip(ts, environment.prompts(ts), strict=True)) for split, ts in everything.items()}
        fitting = [
            [task for task, prompt in known[split] if not prompt or fits(task, prompt, chat)] for split in splits
        ]
        sample = [task for found in fitting for task in pick(_spread(found, tasks, explicit), chosen.rollout, tasks)]
        if not sample:
            raise UsageError(f"{chosen.env.name} has no tasks to check whose prompts fit {chat.max_context} tokens.")
        played = Prober(environment, chosen, sample).play_all()
    seen = {e.task.id: e.messages[: e.prompt_messages] for e in played["noop"]}
    prompts: Prompts = {
        split: [(task, shown) for task, prompt in pairs if (shown := prompt or seen.get(task.id))]
        for split, pairs in known.items()
    }
    lengths = [(task, chat.length(prompt)) for pairs in prompts.values() for task, prompt in pairs]
    overlap = _overlap(everything, prompts)
    bad_rows = [f"{_name(task)}: {n} tokens or more fill the context" for task, n in lengths if n >= chat.max_context]
    problems = [
        *_unfair_scores(played),
        *(f"{count} tasks are in both {pair}." for pair, count in overlap.items() if count),
    ]
    notes = list(_notes(played, chat, chosen.rollout.max_new_tokens, everything))
    if leaks := find_leaks([pair for pairs in prompts.values() for pair in pairs]):
        said, systematic = leaks
        (problems if systematic else notes).append(said)
    first = next((prompt for pairs in prompts.values() for _, prompt in pairs if chat.fits(prompt)), None)
    return {
        "passed": not problems,
        "env": chosen.env.name,
        "tasks": {split: len(found) for split, found in everything.items()},
        "prompt": first and scrubbed(decoded(chat.prompt(first), chat.tokenizer.decode)),
        "prompt_tokens": _percentiles([n for _, n in lengths]),
        "context": chat.max_context,
        "max_new_tokens": chosen.rollout.max_new_tokens,
        "bad_rows": bad_rows,
        "overlap": overlap,
        "policies": {name: _figures(episodes) for name, episodes in played.items()},
        "problems": list(map(scrubbed_error, problems)),
        "notes": list(map(scrubbed_error, notes)),
    }


def _spread(tasks: list[Task], count: int, explicit: object) -> list[Task]:
    """Take tasks at even strides, since neighbours in a list tend to be alike."""
    return tasks if explicit else tasks[:: max(1, len(tasks) // count)]


def _name(task: Task) -> str:
    return task.source or task.id


def _percentiles(lengths: list[int]) -> dict[str, int]:
    ordered = sorted(lengths)
    shares = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
    return {name: ordered[round(share * (len(ordered) - 1))] for name, share in shares.items() if ordered}


def _overlap(tasks: Mapping[Split, list[Task]], prompts: Prompts) -> dict[str, int]:
    """Tasks with the same id, or with the same prompt where prompts tell tasks apart at all."""
    texts = {split: {task.id: repr(list(prompt)) for task, prompt in pairs} for split, pairs in prompts.items()}
    distinctive = len({text for split in texts.values() for text in split.values()}) > 1
    counts = {}
    for one, other in combinations(SPLITS, 2):
        known = set(texts[one].values()) if distinctive else set()
        same_prompt = {name for name, text in texts[other].items() if text in known}
        counts[f"{one} and {other}"] = len(same_prompt | ({t.id for t in tasks[one]} & {t.id for t in tasks[other]}))
    return counts


def _figures(episodes: Sequence[Episode]) -> Result:
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    return {
        "episodes": len(episodes),
        "mean_reward": statistics.fmean(rewards) if rewards else None,
        "successes": sum(bool(episode.success) for episode in episodes),
        "errors": sum(episode.outcome == "error" for episode in episodes),
    }


def _beats(one: Episode, other: Episode) -> bool:
    return one.reward is not None and other.reward is not None and one.reward > other.reward + TOLERANCE


def _unfair_scores(played: Mapping[str, list[Episode]]) -> Iterator[str]:
    """The first task on which each policy shows each fault."""
    faults: dict[str, str] = {}
    for name, episodes in played.items():
        for index, episode in enumerate(episodes):
            for fault, detail in _faults(name, episode, {other: row[index] for other, row in played.items()}):
                faults.setdefault(f"{name} {fault}", f" on {_name(episode.task)}{detail}")
    return (fault + detail for fault, detail in faults.items())


def _faults(name: str, episode: Episode, others: Mapping[str, Episode]) -> Iterator[tuple[str, str]]:
    if episode.error:
        yield "met an error", f": {episode.error.strip().splitlines()[-1]}"
    elif name == "expert":
        if episode.success is False:
            yield "did not succeed", f" (reward {episode.reward})."
        if (episode.reward, episode.messages) != (others["expert again"].reward, others["expert again"].messages):
            yield "played two different episodes", ". The same task must give the same start and the same answers."
    elif name != "expert again":
        if episode.success:
            yield "succeeded", "."
        if name.startswith(CHEAT) and _beats(episode, others["noop"]):
            yield "beat doing nothing", f" ({episode.reward} against {others['noop'].reward})."
        if "expert" in others and _beats(episode, others["expert"]):
            yield "beat the expert", f" ({episode.reward} against {others['expert'].reward})."


def _notes(
    played: Mapping[str, list[Episode]], chat: "Chat", max_new_tokens: int, tasks: Mapping[Split, list[Task]]
) -> Iterator[str]:
    """Remarks that do not fail the check, as what they describe may be intended."""
    if "expert" not in played:
        yield "There is no expert, so nothing shows that the top reward can be reached."
    for name in ("rubbish", "echo"):
        if any(_beats(*pair) for pair in zip(played[name], played["noop"], strict=True)):
            yield f"{name} scores above doing nothing. A policy may learn that before it learns the task."
    replies = [
        m.content for e in played.get("expert", []) for m in e.messages[e.prompt_messages :] if m.role == "assistant"
    ]
    if (longest := max((len(chat.tokenizer.tokenize(reply)) + 1 for reply in replies), default=0)) > max_new_tokens:
        yield f"The expert's longest reply has {longest} tokens, but --max-new-tokens is {max_new_tokens}."
    yield from (f"The {split} split is empty." for split, found in tasks.items() if not found)

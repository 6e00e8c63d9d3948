"""Which tasks a policy has trained on, in its own run or in any that it builds on or distils from."""

from collections.abc import Sequence

from ...core.messages import Message
from ...core.seeds import content_id
from ...core.task import Task
from ...registry.episodes import EpisodeStore
from ...registry.home import Home
from ...registry.runs import TRAINING_KINDS, Run, find_run, lineage
from ..environment import Environment
from ..run_log import RunLog

PROMPT = "prompt:"


def prompt_key(prompt: Sequence[Message], system: str | None) -> str:
    """What stands for a task where there is no id, as in a file of examples.

    Case and spacing do not count, nor does `system`, which the run put before all its prompts.
    """
    text = " ".join(message.content for message in prompt).removeprefix(system or "")
    return PROMPT + content_id(text.casefold().split(), *(image for message in prompt for image in message.images))


def trained_on(home: Home, run: Run, at_start: bool = False) -> set[str]:
    """Task ids, as their environments gave them, and prompt keys. `at_start` leaves out the run's own training."""
    keys: set[str] = set()
    for ancestor in lineage(home, run)[: -1 if at_start else None]:
        if ancestor.kind in TRAINING_KINDS:
            keys |= EpisodeStore(home, ancestor.name).task_ids("train") | set(ancestor.provenance.get("trained_on", []))
            keys |= _known_to_source(home, ancestor)
    return keys


def _known_to_source(home: Home, run: Run) -> set[str]:
    source = find_run(home, run.distilled_from.partition("@")[0]) if run.distilled_from else None
    return trained_on(home, source) if source and source.id < run.id else set()


def seen_at_start(run_log: RunLog, environment: Environment, tasks: Sequence[Task]) -> set[str]:
    """The ids of those tasks that the run's starting policy trained on, or the run that it distils from."""
    keys = trained_on(run_log.home, run_log.run, at_start=True) | _known_to_source(run_log.home, run_log.run)
    seen = {task.id for task in tasks if task.id in keys}
    if any(key.startswith(PROMPT) for key in keys):
        pairs = zip(tasks, environment.prompts(tasks), strict=True)
        seen |= {task.id for task, prompt in pairs if prompt and prompt_key(prompt, environment.system) in keys}
    return seen

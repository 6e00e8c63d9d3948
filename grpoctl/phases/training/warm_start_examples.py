"""A warm start's examples: read, kept apart from the held-out tasks, and tokenised, all before any weights load."""

from collections.abc import Sequence

from jinja2 import TemplateError

from ...core.episode import Episode
from ...core.errors import UsageError
from ...core.progress import log
from ...core.settings import Settings
from ...models.network import Row
from ...rollout.chat import Chat
from ...session.data.layouts import announce
from ...session.data.warm_start_rows import from_file
from ...session.data.warm_start_tokens import Demonstration, tokenised
from ...session.environment import refuse_own_markup
from ...session.origins.seen import prompt_key
from ...session.run_log import RunLog
from ...session.settings.inheritance import has_tasks
from ...session.task_source import TaskSource
from .warm_start_episodes import from_run


def examples(run_log: RunLog, sources: Sequence[TaskSource], chat: Chat) -> list[list[list[Row]]]:
    """Each example's sides, and each side's contexts."""
    settings = run_log.settings
    if path := settings.warm_start.data:
        used = announce(path, settings.data, run_log.run.kind, settings.warm_start)
        run_log.note(columns=run_log.run.provenance["columns"] | {path: used})
        found = from_file(settings, run_log.run.kind)
        firsts = ((example.source, example.sides[0]) for example in found)
        refuse_own_markup(((at, e.messages[: e.prompt_messages]) for at, e in firsts if isinstance(e, Episode)), chat)
    else:
        found = from_run(run_log, settings.train.from_run or "")
    tasks = Tasks(sources, settings)
    kept = [demonstration for demonstration in found if not tasks.holds_out(demonstration)]
    if not kept:
        raise UsageError(f"All {len(found)} examples are of val or test tasks, which are held out. Use train tasks.")
    if len(kept) < len(found):
        log.info(f"Left out {len(found) - len(kept)} of {len(found)} examples: their tasks are held out.")
    usable = _usable(kept, chat)
    run_log.pin("examples", [_content(demonstration) for demonstration, _ in usable])
    run_log.note(trained_on=sorted({name for demonstration, _ in usable for name in tasks.ids(demonstration)}))
    return [sides for _, sides in usable]


class Tasks:
    """The sources' tasks, to be known by their own id or, as in a file's rows, by their prompt."""

    def __init__(self, sources: Sequence[TaskSource], settings: Settings) -> None:
        self._system = settings.rollout.system
        self._train, self._held_out = set[str](), set[str]()
        self._by_prompt: dict[str, set[str]] = {}
        for source in sorted(sources, key=lambda source: not source.share) if has_tasks(settings) else ():
            environment = source.environment
            train = environment.tasks("train") if source.share else []
            held_out = [*environment.tasks("val"), *environment.tasks("test")]
            self._train |= {task.id for task in train}
            self._held_out |= {task.id for task in held_out if source.share or task.id not in self._train}
            for task, prompt in zip(everything := [*train, *held_out], environment.prompts(everything), strict=True):
                if prompt:
                    self._by_prompt.setdefault(prompt_key(prompt, environment.system), set()).add(task.id)

    def ids(self, demonstration: Demonstration) -> set[str]:
        side = demonstration.sides[0]
        if not isinstance(side, Episode):
            return set()
        if (own := side.task.own.id) in self._train or own in self._held_out:
            return {own}
        key = prompt_key(side.messages[: side.prompt_messages], self._system)
        return {own or key} | self._by_prompt.get(key, set())

    def holds_out(self, demonstration: Demonstration) -> bool:
        return not self._held_out.isdisjoint(self.ids(demonstration))


def _usable(found: list[Demonstration], chat: Chat) -> list[tuple[Demonstration, list[list[Row]]]]:
    usable = []
    skipped: dict[str, list[str]] = {}
    for demonstration in found:
        try:
            sides = tokenised(demonstration, chat)
        except TemplateError as error:
            raise UsageError(f"{demonstration.source}: the chat template refuses this chat: {error}") from error
        if fault := _fault(sides, chat.max_context):
            skipped.setdefault(fault, []).append(demonstration.source)
        else:
            usable.append((demonstration, sides))
    notes = [
        f"{len(sources)} example(s) {fault}: {', '.join(sources[:10])}{', ...' if sources[10:] else ''}"
        for fault, sources in skipped.items()
    ]
    if not usable:
        raise UsageError(f"Nothing is left to train on. {'; '.join(notes)}")
    for note in notes:
        log.warning(f"Skipping {note}")
    return usable


def _fault(sides: list[list[Row]], max_context: int) -> str | None:
    if any(len(ids) > max_context for side in sides for ids, _ in side):
        return f"too long for the context of {max_context} tokens"
    if not all(any(positions for _, positions in side) for side in sides):
        return "with no token to learn"
    return "whose chosen and rejected sides are the same" if sides[1:] == sides[:1] else None


def _content(demonstration: Demonstration) -> list[object]:
    """Give what to pin: the messages, since tokens change overnight under a template that tells the date."""
    return [[m.to_dict() for m in side.messages] if isinstance(side, Episode) else side for side in demonstration.sides]

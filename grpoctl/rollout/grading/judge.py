"""A model that scores episodes: a whole group in one request, or each episode alone."""

import json
import random
import threading
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from string import Template
from typing import Annotated, Any
from weakref import WeakValueDictionary

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ...core.episode import Episode
from ...core.errors import UsageError, unknown
from ...core.images import Image, names_in
from ...core.messages import Message, split_prefill, unmarked
from ...core.parts import for_openai
from ...core.seeds import content_id, derive_seed
from ...core.settings import JudgeSettings
from ...core.task import Task
from ...registry.verdicts import Verdicts
from ..endpoint import Endpoint, EndpointError

DEFAULT_RUBRIC = "How correctly and completely does the attempt do what the prompt asks? Partial progress earns part."
SCORE, ORIGINAL, EXPLANATION = "judge", "before_judge", "judge_explanation"

Verdict = dict[str, tuple[float, str]]
"""A score and its explanation, by the content of the attempt."""


class BadVerdict(Exception):
    pass


class Entry(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str
    explanation: str = ""
    score: Annotated[float, Field(ge=0, le=1, strict=True)]


class Scores(BaseModel):
    scores: list[Entry]


class Judge:
    """Asks a model to score episodes. Safe to share between threads."""

    def __init__(self, endpoint: Endpoint, settings: JudgeSettings, verdicts: Verdicts) -> None:
        self._endpoint, self._settings, self._verdicts = endpoint, settings, verdicts
        template = Template((resources.files("grpoctl.templates") / "judge.txt").read_text(encoding="utf-8"))
        self._instructions = template.substitute(rubric=settings.rubric or DEFAULT_RUBRIC)
        self._asking: WeakValueDictionary[str, threading.Semaphore] = WeakValueDictionary()
        self._lock = threading.Lock()

    def check(self, tasks: Sequence[Task]) -> None:
        columns = {column for task in tasks for column in task.data}
        if tasks and (missing := [column for column in self._settings.columns if column not in columns]):
            raise UsageError(f"judge.columns: {unknown('column', missing[0], columns)}")

    def grade(self, fresh: Sequence[Episode], earlier: Sequence[Episode], retries: int) -> list[Episode]:
        """Score the `fresh` members of a group. Scores from one request belong together, so `earlier` ones follow."""
        failed = [episode for episode in fresh if episode.outcome == "error"]
        wanted = [episode for episode in fresh if episode.outcome != "error"]
        if self._settings.mode == "episode" or not wanted:
            return failed + [judged for episode in wanted for judged in self._judged([episode], [], retries)]
        return failed + self._judged(wanted, [episode for episode in earlier if SCORE in episode.parts], retries)

    def _judged(self, fresh: list[Episode], earlier: list[Episode], retries: int) -> list[Episode]:
        episodes = fresh + earlier
        try:
            verdict = self._verdict(episodes, retries)
        except (BadVerdict, EndpointError) as error:
            failure = f"The judge gave no verdict: {error}"
            return [replace(e, outcome="error", reward=None, success=None, error=failure, graded=True) for e in fresh]
        originals = [e.reward for e in fresh] + [e.parts.get(ORIGINAL) for e in earlier]
        return [self._scored(e, r, *verdict[content_id(_attempt(e))]) for e, r in zip(episodes, originals, strict=True)]

    def _scored(self, episode: Episode, original: float | None, score: float, explanation: str) -> Episode:
        kept = (original or 0.0) if self._settings.combine == "add" else 0.0
        return replace(
            episode,
            reward=kept + self._settings.weight * score,
            parts={**episode.parts, SCORE: score, **({} if original is None else {ORIGINAL: original})},
            info={**episode.info, EXPLANATION: explanation},
            graded=True,
        )

    def _verdict(self, episodes: Sequence[Episode], retries: int) -> Verdict:
        """Score some attempts. Equal ones are shown once, so they get equal scores."""
        first = episodes[0]
        prompt, _ = split_prefill(first.messages[: first.prompt_messages])  # Each attempt begins with it.
        task: dict[str, Any] = {"prompt": [unmarked(message.to_dict()) for message in prompt]}
        if self._settings.columns:
            task["reference"] = {column: first.task.data.get(column) for column in self._settings.columns}
        attempts = {content_id(attempt): attempt for attempt in map(_attempt, episodes)}
        judge = self._endpoint.url, self._endpoint.model, self._settings.extra_body, self._instructions
        question = content_id(judge, task, sorted(attempts))
        with self._lock:
            asking = self._asking.setdefault(question, threading.Semaphore())
        with asking:  # Another group may have the very same question.
            if (verdict := self._verdicts.get(question)) is None:
                verdict = self._ask(question, task, attempts, retries)
                self._verdicts.put(question, verdict)
        return dict(verdict)

    def _ask(self, question: str, task: dict[str, Any], attempts: dict[str, Any], retries: int) -> Verdict:
        """Ask for scores, in another order on each try, since judges favour some places in a list."""
        for left in range(retries, -1, -1):
            order = random.Random(derive_seed(question, left)).sample(sorted(attempts), len(attempts))
            keys = {f"attempt-{place}": key for place, key in enumerate(order, 1)}
            shown = task | {"attempts": [{"id": id_, "messages": attempts[key]} for id_, key in keys.items()]}
            text = json.dumps(shown, ensure_ascii=False, default=str).encode(errors="replace").decode()
            messages = [*task["prompt"], *(message for key in order for message in attempts[key])]
            content = _with_images(text, [task.get("reference", {}), *messages])
            request: list[dict[str, Any]] = [
                {"role": "system", "content": self._instructions},
                {"role": "user", "content": content},
            ]
            try:
                entries = _entries(self._endpoint.chat(request)["message"].get("content") or "", list(keys))
                break
            except BadVerdict:
                if not left:
                    raise
        return {keys[entry.id]: (entry.score, entry.explanation) for entry in entries}


def _attempt(episode: Episode) -> list[dict[str, Any]]:
    return [unmarked(message.to_dict()) for message in episode.messages[episode.prompt_messages :]]


def _with_images(text: str, holders: Sequence[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """The question, and then each image that it names, once, after its name."""
    names = dict.fromkeys(name for holder in holders for name in names_in(holder))
    images = [part for name in names for part in (f"The image {name}:", Image.of(name))]
    return for_openai([text, *images]) if images else text


def _entries(reply: str, ids: list[str]) -> list[Entry]:
    """Parse the judge's reply. Thinking before the object, and a code fence around it, are allowed."""
    text = Message("assistant", reply).text
    try:
        entries = Scores.model_validate_json(text[text.find("{") : text.rfind("}") + 1]).scores
    except ValidationError as error:
        raise BadVerdict(f"{error.errors()[0]['msg']}, in {reply!r:.300}") from None
    if sorted(entry.id for entry in entries) != sorted(ids):
        raise BadVerdict(f"it scored {[entry.id for entry in entries]!r:.300}, and was asked for {ids}")
    return entries

"""One reply to each prompt of a file, scored by `--reward` alone."""

import unicodedata
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from grpoctl import Env, Image, Message, Split, Step, Task, UsageError, content_id, prompt_of, read_tasks

Splits = dict[Split, list[Task]]

_SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Prompts(Env):
    rewarded = False
    reads_data = True
    reads_columns = True
    defaults: ClassVar[Mapping[str, Any]] = {"rollout.max_turns": 1, "rollout.max_new_tokens": 512}
    cpu_defaults: ClassVar[Mapping[str, Any]] = {"rollout.max_new_tokens": 128}

    def tasks(self, split: Split) -> Sequence[Task]:
        data, training = self.context.data, self.context.training
        if data.path is None:
            raise UsageError("The prompts environment needs a file. Give it with --data FILE.")
        tasks = self.read(data.path)
        if any(task.data.get("split") is not None for task in tasks):
            splits: Splits = {"train": [], "val": [], "test": []}
            for task in tasks:
                splits[named_split(task)].append(task)
        elif not training:
            return self.read(data.eval_path) if data.eval_path and split == "val" else tasks
        else:
            splits = _by_hash(tasks, 0 if data.eval_path else data.holdout, self._place)
        if data.eval_path:
            splits["val"] = self.read(data.eval_path)
        splits = _disjoint(splits, self._place)
        if training:
            if data.holdout == 0 and not data.eval_path:
                splits["val"], splits["test"] = [], []
            _check_sizes(splits, data.path, expect_held_out=data.holdout > 0)
        return splits[split]

    def read(self, path: str) -> list[Task]:
        return read_tasks(path, self.context.data)

    def identity(self, task: Task) -> object:
        """What keeps tasks in one split: a prompt that differs only in case, spacing, Unicode form or being a chat.

        Other images make it another prompt.
        """
        prompt = task.data["prompt"]
        texts = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
        images = task.data.get("images")
        shown = [image for image in images if isinstance(image, Image)] if isinstance(images, list) else []
        return [*(unicodedata.normalize("NFKC", text).casefold().split() for text in texts), *shown]

    def prompt(self, task: Task) -> list[Message]:
        return prompt_of(task)

    def reset(self, task: Task) -> list[Message]:
        return self.prompt(task)

    def step(self, reply: Message) -> Step:
        return Step(done=True)

    def _place(self, task: Task) -> float:
        """A number from 0 to 1."""
        return int(content_id(self.identity(task)), 16) / 16**16


def named_split(task: Task) -> Split:
    value = task.data.get("split")
    if (name := str(value).strip().lower()) not in _SPLIT_NAMES:
        found = "missing" if value is None else repr(value)
        raise UsageError(f"{task.source}: the split is {found}. Write train, val or test, or rename the column.")
    return _SPLIT_NAMES[name]


def _by_hash(tasks: list[Task], share: float, place_of: Callable[[Task], float]) -> Splits:
    """Fixed cuts, not quantiles, so that adding rows moves no held-out prompt into training."""
    places = [place_of(task) for task in tasks]
    ordered = sorted(set(places))
    test_below, val_from = 0.0, 2.0
    if share and len(ordered) >= 3:  # In a small file the cuts move until each split has a prompt.
        test_below = min(max(share, ordered[1]), ordered[-2])
        first_train = next(index for index, place in enumerate(ordered) if place >= test_below)
        val_from = max(min(1 - share, ordered[-1]), ordered[first_train + 1])
    splits: Splits = {"train": [], "val": [], "test": []}
    for task, place in zip(tasks, places, strict=True):
        splits["test" if place < test_below else "val" if place >= val_from else "train"].append(task)
    return splits


def _disjoint(splits: Splits, place_of: Callable[[Task], float]) -> Splits:
    """A prompt that was put in several splits stays in the one that is held out most."""
    kept: Splits = {}
    taken: set[float] = set()
    for split in ("test", "val", "train"):
        placed = [(task, place_of(task)) for task in splits[split]]
        kept[split] = [task for task, place in placed if place not in taken]
        if dropped := [task for task, place in placed if place in taken]:
            warnings.warn(
                f"Left out of {split}, as a held-out row has the same prompt: {_some(dropped)}.", stacklevel=1
            )
        taken.update(place for _, place in placed)
    return kept


def _check_sizes(splits: Splits, path: str, expect_held_out: bool) -> None:
    if not splits["train"]:
        raise UsageError(
            f"Every prompt of {path} is held out, by its split column or --eval-data. None is left to train on."
        )
    if expect_held_out and (empty := [split for split in splits if not splits[split]]):
        warnings.warn(
            f"{path} gives no {' or '.join(empty)} tasks. With 3 or more different prompts and no --eval-data, "
            "both are held out for you; a split column can also name them.",
            stacklevel=1,
        )


def _some(tasks: list[Task]) -> str:
    return ", ".join(str(task.source) for task in tasks[:3]) + (f" and {len(tasks) - 3} more" if tasks[3:] else "")

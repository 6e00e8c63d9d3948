"""The starter: turn a sentence about a person into a JSON object."""

import json
import random
import re
from typing import Any, ClassVar

from grpoctl import Env, Message, Split, Step, Task, content_id

INSTRUCTION = "Reply with the name and age as a JSON object, and nothing else."

NAMES = {
    "train": """Aaron Abigail Ahmed Alice Amara Anders Bianca Boris Carlos Chloe Daniel Deepa Diego Elena Emeka Emma
        Farid Fiona George Grace Hana Henry Ingrid Isaac Jamal Julia Kenji Laura Leon Lucia Marco Maya Nadia Noah Olga
        Omar Paula Peter Priya Rafael Rosa Samuel Sofia Thomas Ursula Victor Wendy Yusuf""",
    "val": "Adrian Bella Cedric Dalia Edgar Freya Gustav Helen Ivan Jasmine Kofi Lena Miguel Nora Oscar Petra",
    "test": """Anita Bruno Clara Dmitri Esther Felix Gloria Hugo Irene Jonas Karim Lydia Martin Naomi Otto Pablo Rachel
        Simon Tara Umar Vera Walter Yara Zoe""",
}
WORDINGS = {
    "train": (
        "{name} is {age} years old.",
        "{name}, aged {age}, lives by the sea.",
        "My neighbour {name} just turned {age}.",
        "At {age}, {name} still cycles to work.",
        "We hired {name}, who is {age}.",
        "The {age}-year-old {name} won the race.",
        "{name} ({age}) plays the violin.",
        "Our guide was {name}, age {age}.",
    ),
    "val": (
        "{name}, now {age}, runs a bakery.",
        "This year {name} is {age}.",
        "A letter came for {name}, who has reached {age}.",
    ),
    "test": (
        "Yesterday {name} celebrated turning {age}.",
        "{name} is a teacher and is {age}.",
        "Aged {age}, {name} moved to the city.",
        "I met {name}, a {age}-year-old nurse.",
    ),
}
SIZES = {"train": 2000, "val": 200, "test": 200}
WEIGHTS = {"json": 0.2, "name": 0.2, "age": 0.2, "exact": 0.4}


class Extract(Env):
    defaults: ClassVar = {
        "rollout.max_turns": 1,
        "rollout.max_new_tokens": 32,
        "rollout.max_tasks": 32,
        "eval.val_tasks": 32,
        "eval.test_tasks": 64,
    }

    def tasks(self, split: Split) -> list[Task]:
        stream = random.Random(split)
        everyone = [(w, name, age) for w in WORDINGS[split] for name in NAMES[split].split() for age in range(18, 90)]
        chosen = sorted(everyone, key=lambda _: stream.random())[: SIZES[split]]
        rows = [{"sentence": w.format(name=name, age=age), "name": name, "age": age} for w, name, age in chosen]
        return [Task(content_id(row), row) for row in rows]

    def prompt(self, task: Task) -> list[Message]:
        return [Message("user", f"{task.data['sentence']}\n\n{INSTRUCTION}")]

    def reset(self, task: Task) -> list[Message]:
        self.answer = {"name": task.data["name"], "age": task.data["age"]}
        return self.prompt(task)

    def step(self, reply: Message) -> Step:
        braces = re.search(r"\{[^{}]*\}", reply.text)
        pairs = _pairs(braces[0]) if braces else None
        found = dict(pairs or [])
        right = {key: repr(found.get(key)) == repr(value) for key, value in self.answer.items()}
        exact = all(right.values()) and len(_pairs(reply.text) or []) == 2
        parts = {"json": pairs is not None, **right, "exact": exact}
        reward = sum(WEIGHTS[name] for name, earned in parts.items() if earned)
        return Step(reward=round(reward, 6), done=True, parts=parts, success=exact)

    def expert(self) -> str:
        return json.dumps(self.answer)


def _pairs(text: str) -> tuple[tuple[str, Any], ...] | None:
    """A JSON object's keys and values, repeated keys included. None for anything else."""
    try:
        value = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, tuple) else None

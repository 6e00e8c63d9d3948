"""Ten kinds of puzzle, in equal numbers, each of which hides one word. Held-out puzzles hide other words."""

import random
from collections.abc import Callable

from grpoctl import Env, Message, Split, Step, Task

NOUNS = """bird lamp door fish tree book road milk rain ship king moon star wall bread chair cloud horse house apple
    stone river table plant glass grass clock train sugar paper shirt knife snake tiger wheel beach candle garden
    window bridge forest rabbit pencil bottle castle flower island monkey"""
WORDS = NOUNS.split()
HELD_OUT = 8

Pose = Callable[[str, random.Random], str]


def last_of_three(word: str, stream: random.Random) -> str:
    return f"Last word of: {' '.join(stream.sample([other for other in WORDS if other != word], 2))} {word}"


def shifted(word: str, by: int = 1) -> str:
    return "".join(chr((ord(letter) - 97 + by) % 26 + 97) for letter in word)


def cipher(by: int) -> Pose:
    return lambda word, _: f"Shift back by {by}: {shifted(word, by)}"


CIPHERS = {f"caesar {by}": cipher(by) for by in range(2, 26)}
KINDS: dict[str, Pose] = {
    "copy": lambda word, _: f"Repeat: {word}",
    "case": lambda word, _: f"Lower case of {word.upper()}",
    "singular": lambda word, _: f"Singular of {word}{'es' if word.endswith(('h', 's')) else 's'}",
    "last": last_of_three,
    "backwards": lambda word, _: f"Read backwards: {word[::-1]}",
    "anagram": lambda word, stream: f"Unscramble: {''.join(stream.sample(word, len(word)))}",
    "caesar": lambda word, _: f"Shift back by one: {shifted(word)}",
    "pig latin": lambda word, _: f"From Pig Latin: {word[1:]}{word[0]}ay",
    "ends": lambda word, _: f"Swap first and last letter: {word[-1]}{word[1:-1]}{word[0]}",
    "mirror": lambda word, _: f"Decode Atbash: {''.join(chr(219 - ord(letter)) for letter in word)}",
}


class WordPuzzles(Env):
    """With `scenarios`, each task is labelled with its kind. `ciphers` adds 24 kinds to `train`, all out of reach."""

    def __init__(self, scenarios: bool = True, ciphers: bool = False) -> None:
        self.scenarios, self.ciphers = scenarios, ciphers

    def tasks(self, split: Split) -> list[Task]:
        words = random.Random(0).sample(WORDS, len(WORDS))
        kinds = KINDS | CIPHERS if self.ciphers and split == "train" else KINDS
        return [
            Task(
                f"{kind}: {word}",
                {"puzzle": pose(word, random.Random(word)), "word": word},
                scenario=kind if self.scenarios else None,
            )
            for word in {"train": words[HELD_OUT:], "val": words[:HELD_OUT], "test": []}[split]
            for kind, pose in kinds.items()
        ]

    def reset(self, task: Task) -> list[Message]:
        self.word = task.data["word"]
        return [Message("system", "Answer with one word."), Message("user", task.data["puzzle"])]

    def step(self, reply: Message) -> Step:
        right = reply.text.rpartition(":")[2].strip().lower() == self.word
        return Step(reward=float(right), done=True, success=right)

"""What reading every grader of reasoning-gym 0.1.25 found, and whether that is the code installed."""

import functools
import hashlib
import re
from importlib.util import find_spec
from pathlib import Path

from grpoctl import UsageError

REVIEWED = "ef27566a86941f46"

REFUSED = {
    "boxnet": "it gives no solution, so nothing shows that its grader can be satisfied",
    "coin_flip": "its grader compares first digits, so `0` is right for every probability below 1",
    "composite": "it only mixes other generators, as a list in `task` does",
    "game_of_life_halting": "its grader takes any reply that is not empty",
    "propositional_logic": "its grader takes a premise, repeated, for a conclusion",
    "puzzle24": "its grader takes any four numbers, so `6+6+6+6` solves every puzzle",
    "rush_hour": "it gives no solution, so nothing shows that its grader can be satisfied",
}

_FUNCTIONS = "a?(?:sin|cos|tan)h?|sec|csc|cot|exp|log|ln|sqrt|Abs|pi"
_FORMULA = rf"(?:[-+*/()\s]|[0-9]++(?:\.[0-9]++)?|(?:{_FUNCTIONS}|[A-Za-z])\b)++"

# These graders give the answer to `eval`, or to sympy's parser, which calls it. A sandbox alone would not do: there,
# `integrate(...)` would still be paid, and code could read the grader's reference. So they see only what is no program.
EVALUATED = {
    "binary_matrix": r"[0-9\s\[\],]++",
    "countdown": r"(?:[-+0-9()\s]|[*/](?![*/]))++",
    "intermediate_integration": _FORMULA,
    "n_queens": r"""[Q_\s\[\],'"]++""",
    "polynomial_multiplication": _FORMULA,
    "simple_integration": _FORMULA,
    "spiral_matrix": r"[0-9\s\[\],]++",
    "string_insertion": r"""[A-E\s\[\],'"]++""",
}
# These take NaN for any number.
_WITHOUT_NAN = dict.fromkeys(("complex_arithmetic", "number_sorting"), r"[^Nn]++")
# This one makes its tasks by running programs that a language model wrote.
_RUNS_PROGRAMS = "codeio"


def may_be_graded(generator: str, answer: str) -> bool:
    """Whether an answer has a form that its generator's grader can be trusted with."""
    return bool(re.fullmatch((EVALUATED | _WITHOUT_NAN).get(generator, r"(?s).+"), answer))


def needs_sandbox(generator: str) -> bool:
    """In any other release, any grader may evaluate its answer."""
    return generator in EVALUATED or generator == _RUNS_PROGRAMS or installed() != REVIEWED


@functools.cache
def installed() -> str:
    """A hash of the library's source. Its version number is not enough, since it stays the same between releases."""
    spec = find_spec("reasoning_gym")
    if spec is None or spec.origin is None:
        raise UsageError("This needs reasoning-gym. In the grpoctl checkout: pip install '.[reasoning-gym]'")
    digest = hashlib.sha256()
    for file in sorted(Path(spec.origin).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]

import textwrap

import pytest

from grpoctl.inputs.code.fingerprints import Fingerprint

SCRIPT = """
import functools, re
LIMIT = 3
@functools.cache
def helper(text): return text.strip()
class Scale:
    power = 1
    def __init__(self, by): self.by = by
    @staticmethod
    def of(value): return value + 0
def make(options, scale):
    calls = 0
    def score(completion, least=2):
        nonlocal calls
        calls += 1
        if re.search("a+", helper(completion)) and completion in {"x", "y"}:
            return scale.of(options["worth"]) * LIMIT
        return round(least, ndigits=1)
    return score
score = make({"worth": 5}, Scale(7))
"""


def fingerprint(*cells, mutable=True):
    namespace = {"__name__": "__main__"}
    for number, cell in enumerate(cells):
        exec(compile(cell, f"cell{len(cells)}-{number}", "exec"), namespace)
    found = Fingerprint(namespace["score"], mutable)
    return found.code, found.globals


def test_comments_cells_and_counters_change_nothing():
    imports, rest = SCRIPT.split("LIMIT = 3")
    assert fingerprint(imports, "# Note\n\nLIMIT = 3" + rest, "score('b')") == fingerprint(SCRIPT)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"a+"', '"b+"'),
        ("strip", "lower"),
        ("least=2", "least=3"),
        (") and ", ") or "),
        ('"y"', '"z"'),
        (": 5", ": 6"),
        ("Scale(7)", "Scale(8)"),
        ("power = 1", "power = 2"),
        ("value + 0", "value - 0"),
        ("ndigits", "digits"),
    ],
)
def test_any_edit_that_the_function_reaches_changes_its_code(old, new):
    assert fingerprint(SCRIPT.replace(old, new))[0] != fingerprint(SCRIPT)[0]


def test_globals_are_told_apart_and_a_dict_may_be_state():
    (code, variables), edited = fingerprint(SCRIPT), fingerprint(SCRIPT.replace("LIMIT = 3", "LIMIT = 4"))
    assert edited[0] == code and edited[1] != variables
    assert fingerprint(SCRIPT.replace(": 5", ": 6"), mutable=False) == fingerprint(SCRIPT, mutable=False)


def test_a_reward_that_is_a_librarys_object_counts_with_its_settings():
    narrow, again, wide = (Fingerprint(textwrap.TextWrapper(width).fill, mutable=True).code for width in (5, 5, 9))
    assert narrow == again != wide

"""Reading one answer as a number or an expression, and comparing two. math-verify parses, and compares expressions."""

import functools
import logging
import re
from fractions import Fraction
from typing import Any

from .notation import MAX_CHARACTERS, as_latex

_DECIMAL = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?")
_INTEGER = re.compile(r"-?\d+")
_FRACTION = re.compile(r"(-?)(?:(\d*)\\[dt]?frac\{(\d+)\}\{([1-9]\d*)\}|(\d+)/([1-9]\d*))")
_CLOCK = re.compile(r"0?(\d\d?(?::[0-5]\d)+) ?(?:([ap])\.? ?m)?", re.IGNORECASE)
_SIDE_BY_SIDE = re.compile(r"(?<![\w^.])(?<!frac )\d[\d.]* \.?\d")
_TUPLE = re.compile(r"\([^()]*,[^()]*\)")
_LIST = re.compile(r"[^()\[\]=]*,[^()\[\]=]*")
_BASE = re.compile(r"(?<=\d)_\{?(\d+)\}?$")
_WORDS = re.compile(r"(?<![^,(\[]) ?([a-zA-Z]{3,}(?: [a-zA-Z]+)*|[a-zA-Z]{2}$)(?= ?(?:[,)\]]|$))")
_LARGEST_POWER = 400
_MOST_WORDS = 8


def number(answer: str) -> Fraction | None:
    """The value of an answer that is wholly one number: a decimal, a fraction, or either times a power of ten.

    `17 \\times 23` is no number, or a policy would be paid for repeating the question.
    """
    if _DECIMAL.fullmatch(answer):
        return Fraction(answer)
    latex = _right_side(as_latex(answer)).removesuffix(r"\%")
    latex = re.sub(r"(?<=\d)[mghsL]$", "", latex)  # In algebra these would be variables.
    if (plain := _plain_number(latex)) is not None:
        return plain
    if re.search(r"[,:_]|\\(?![dt]?frac|times|cdot)", latex) or not re.search(r"/|frac|10\^|^-?[({]", latex):
        return None
    return _literal(_expression(latex))


def is_plain(answer: str) -> bool:
    """Whether `number` reads it without the parser."""
    return _plain_number(as_latex(answer)) is not None


@functools.cache
def load_parser() -> None:
    """It takes seconds, which must not count against the time limit of the first reply."""
    same_mathematics(r"\frac{x}{2} + 0.5", "(x + 1) / 2")


def is_percentage(answer: str) -> bool:
    return "%" in answer or "percent" in answer


@functools.lru_cache(maxsize=1024)
def same_mathematics(reference: str, answer: str) -> bool:
    from math_verify import verify

    expected, given = as_latex(reference), as_latex(answer)
    if _INTEGER.fullmatch(expected) and _INTEGER.fullmatch(given):  # Most answers are, and `verify` is slow to say no.
        return int(expected) == int(given)
    if any(clocks := [_CLOCK.fullmatch(expected), _CLOCK.fullmatch(given)]):  # 2:15 is not 4:30, as a ratio would be.
        times = [(clock[1], (clock[2] or "").lower()) for clock in clocks if clock]
        return len(times) == 2 and times[0][0] == times[1][0] and {times[0][1], times[1][1]} != {"a", "p"}
    if not given or (expected.replace(" ", "") == given.replace(" ", "") and not _SIDE_BY_SIDE.search(given)):
        return bool(given)
    if _BASE.findall(given) != _BASE.findall(expected):  # The parser drops a number's base.
        return False
    if not re.search(r"[=<>]|\\(?:[lg]eq?|in)\b", expected) and "," not in expected:
        exact, *rounded = given.split(r"\approx")
        given = _right_side(given)
        if given and rounded and re.search(r"\d|\\pi", exact := exact.rpartition("=")[2]):
            given = exact.strip()
    elif _TUPLE.fullmatch(expected) and _LIST.fullmatch(given):  # A bare list would match a tuple in any order.
        given = f"({given})"
    elif _LIST.fullmatch(expected) and _TUPLE.fullmatch(given):
        expected = f"({expected})"
    gold, found = _expression(expected), _expression(given)
    if gold is None or found is None:
        return False
    if getattr(gold, "is_Equality", False) and gold.lhs.is_Add and "=" not in given:  # 5 is not x + y = 5.
        return False
    # Its precision is in decimal places, at which any two tiny numbers are equal.
    zeros = max(_leading_zeros(gold), _leading_zeros(found))
    precision = {"float_rounding": max(6, zeros + 4), "numeric_precision": 15 + 2 * zeros}
    return bool(verify(gold, found, allow_set_relation_comp=True, timeout_seconds=None, **precision))


def is_readable(reference: str) -> bool:
    """Whether it can be an answer. Parsing each reference would take minutes for a large file, so this does not."""
    latex = as_latex(reference) if len(reference) <= MAX_CHARACTERS else ""
    words = re.findall(r"(?<![\\\w{])[^\W\d_]{3,}", latex)
    braces = re.sub(r"\\.", "", latex)
    return bool(latex) and len(words) <= _MOST_WORDS and braces.count("{") == braces.count("}")


def is_list(reference: str) -> bool:
    """Whether it is several values in no order, such as an equation's roots."""
    expression = _expression(as_latex(reference))
    return bool(getattr(expression, "is_FiniteSet", False)) and len(expression) > 1


def _plain_number(latex: str) -> Fraction | None:
    """The usual forms skip the parser, which would take minutes over the references of a large file."""
    decimal = re.sub(r"\\times10\^\{(-?\d+)\}$", r"e\1", latex)
    if _DECIMAL.fullmatch(decimal):
        return Fraction(decimal)
    if found := _FRACTION.fullmatch(latex):
        size = int(found[2] or 0) + Fraction(int(found[3] or found[5]), int(found[4] or found[6]))
        return -size if found[1] else size
    return None


def _right_side(latex: str) -> str:
    """Of `x = 20 + 38 = 58`. Empty unless each other side is a name or has that value, so not of `2x = 58`."""
    *others, last = (side.strip() for side in re.split(r"=|\\approx", latex))
    for side in others:
        if _is_name(side):
            continue
        first, second = _expression(side), _expression(last)
        if not (getattr(first, "is_number", False) and getattr(second, "is_number", False)):
            return ""
        places = len(re.sub(r"^[^.]*\.?", "", last)) if _DECIMAL.fullmatch(last) else 9
        gap = abs((first - second).doit().evalf(30))
        if not (gap.is_comparable and gap < Fraction(1, 10**places)):
            return ""
    return last


def _is_name(latex: str) -> bool:
    """Such as `total cost`, `x_1` or `f(2)`."""
    return not re.search(r"[\d<>!,]|\\pi|\\not", re.sub(r"_\{?\d+\}?|(?<=[a-zA-Z])\([^()]*\)", "", latex))


@functools.lru_cache(maxsize=1024)
def _expression(latex: str) -> Any:
    """All of the text as one SymPy object, or None. Left to search it, math-verify would pick one number of many."""
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own time limits are off.
    if not latex or _SIDE_BY_SIDE.search(latex) or latex.count("{") != latex.count("}"):
        return None
    # It would add the factors of `2(3)`, let the letters of a word commute, and take `R` for `r`.
    latex = re.sub(r"((?<![\w^.{])(?<!frac )\d+|\)) ?(?=[(\[{]|\\d?binom)", r"\1\\cdot ", latex)
    latex = _WORDS.sub(r"\\text{\1}", latex)
    letters = set(re.findall(r"(?<![\\a-zA-Z])[a-zA-Z](?![a-zA-Z])", latex))
    latex = re.sub(r"\b[A-Z]\b", lambda found: found[0] + "_{0}" * (found[0].lower() in letters), latex)
    latex = re.sub(r"\\[dt]?frac ?(\\pi|\w) ?", r"\\frac{\1}", latex)
    # Its own list of units has `t`, `c` and `m`, which would make `2t` equal to 2.
    cleaning = LatexNormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all")
    config = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=cleaning)]
    found = parse(f"\\boxed{{{latex}}}", config, "no_fallback", "first_match", parsing_timeout=None)
    return found[0] if found else None


def _literal(expression: Any) -> Fraction | None:
    if getattr(expression, "is_Rational", False) or getattr(expression, "is_Float", False):
        return Fraction(str(expression))
    if getattr(expression, "is_Pow", False) and (base := _literal(expression.base)):
        power = expression.exp
        allowed = power == -1 or (base == 10 and power.is_Integer and abs(power) <= _LARGEST_POWER)
        return base ** int(power) if allowed else None
    if getattr(expression, "is_Mul", False):
        factors = [_literal(factor) for factor in expression.args]
        counted = [factor for factor in expression.args if not factor.is_Pow and factor not in (1, -1)]
        if len(counted) <= 1 and None not in factors:
            return functools.reduce(lambda product, factor: product * (factor or 0), factors, Fraction(1))
    return None


def _leading_zeros(expression: Any) -> int:
    """After the decimal point, in the smallest constant of an expression."""
    from sympy import log

    if getattr(expression, "is_number", False):
        size = abs(expression.doit().evalf())
        return max(0, -int(log(size, 10).evalf())) if size.is_Float and size else 0
    parts = expression if getattr(expression, "is_Matrix", False) else getattr(expression, "args", ())
    return max(map(_leading_zeros, parts), default=0)

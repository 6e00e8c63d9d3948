"""From the ways in which people write a value to LaTeX that math-verify reads as they meant it."""

import re
import string
import unicodedata

MAX_CHARACTERS = 1000
"""Of one answer. Callers keep to it, since some of these searches are quadratic."""

FUNCTIONS = r"(?:pi|sqrt|(?:arc)?(?:sin|cos|tan|cot)h?|log|ln|exp)"
ARITHMETIC = r"(?:squared|cubed|factorial|plus|minus|root|halves|thirds|tenths|hundred(?:ths)?|thousand|[mb]illion)"
"""Words that change the number before them, and so are no units."""

_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_SIGNS = str.maketrans(
    dict.fromkeys("\u2212\u2013", "-")
    | dict.fromkeys("\u00d7\u00b7", r"\times ")
    | {"÷": "/", "π": r"\pi ", "∞": r"\infty ", "°": r"^\circ ", "±": r"\pm ", "≈": r"\approx "}
    | {"≠": r"\neq ", "≤": r"\le ", "≥": r"\ge "}
)
_STYLED = re.compile(r"\\(?:math(?:bf|it|sf|tt)|boldsymbol|bm|underline|boxed) ?\{((?:[^{}]|\{[^{}]*\})*)\}")
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|mathrm|mbox) ?\{((?:[^{}]|\{[^{}]*\})*)\}")
_UNIT_LETTER = "[mgshlLNJVWACFK]"
_UNIT = re.compile(
    rf"""(?:
        (?<=[\d}})%])\ ?(?:[ckm]m|[km]gs?|m[lLis]|ft|in|lbs?|oz|hrs?|min|yd|sq|st|nd|rd|th|k?Hz|k[JNW])
        | (?:\ an?\ |[ /-])(?P<word>[^\W\d_]{{3,}})
        | (?<=\d)\ {_UNIT_LETTER}
    )\b(?:[ ./'&-]*[^\W\d_]+\b|\ ?\^\{{?-?[123]\}}?)*\.?$""",
    re.VERBOSE,
)
_NOT_UNITS = re.compile(rf"^\W*(?:{ARITHMETIC}|{FUNCTIONS}|times pi)\b|\b(?:or|half|not|wrong|than)\b")


def unstyled(text: str) -> str:
    """Without LaTeX's fonts and spacing, so that what stood in `\\text{}` is plain words."""

    def words(found: re.Match[str]) -> str:
        after_value = re.search(r"(?:[\d}]|\\pi|\\circ) ?$", found.string[: found.start()])
        return " " + (re.sub(rf"^ ?{_UNIT_LETTER}\b", "units", found[1]) if after_value else found[1]) + " "

    text = re.sub(r"(?<=\d)(?:,\\! ?|\{,\}|\\,|[\u2009\u202f])(?=\d{3}(?!\d))", "", text)
    text = re.sub(r"(?<!\\)\\(?:[,;:! ]|q?quad\b|displaystyle\b|(?:left|right)\b\.?)|~", " ", text)
    text = _STYLED.sub(r"\1", " ".join(text.split()))
    text = re.sub(r"(?<=[\d}]) ?\\(?:text|mathrm)\{([ie])\}", r"\1", text)
    return " ".join(_TEXT.sub(words, text).split())


def as_latex(text: str) -> str:
    """One answer without its delimiters, emphasis, currency and units."""
    text = re.sub(r"(?<=\w)\*\*(?=\w)", "^", unstyled(text))
    text = re.sub(r"(?<!\\)\\[()\[\]]|\\?[$€£¥₹¢]|\*\*|__|[`\"]", "", text).strip(" *").rstrip(" .,;:")
    text = re.sub(r"^[^\W\d_][^\W\d_ ]*(?: [^\W\d_]+)*: ", "", text)
    text = _numerals(_symbols(text)).strip()
    unit = _UNIT.search(text)
    if unit and re.search(r"\d|\\pi", text[: unit.start()]) and not _NOT_UNITS.search(unit[0]):
        variables = unit["word"] and unit["word"] in string.ascii_lowercase  # Such as `2 xyz`.
        text = text if variables else text[: unit.start()]
    return re.sub(r" ?(?:\^ ?\\circ|\^\{\\circ ?\}|\\degree) ?[CF]?$", "", text).strip()


def _symbols(text: str) -> str:
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda found: f"^{{{found[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda found: " " + unicodedata.normalize("NFKC", found[0]).replace("\u2044", "/"), text)
    text = re.sub(r"√ ?([\d.]+|\w)|(?:√|\\?sqrt) ?\(([^()]*)\)", r"\\sqrt{\1\2}", text.translate(_SIGNS))
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)
    text = re.sub(rf"(?<![\\a-zA-Z])({FUNCTIONS})\b", r"\\\1", text)
    text = re.sub(r"(?<=\d) x (?=\d)", r" \\times ", text)
    text = re.sub(r" ?(?:\\?%|\bper ?cent\b)", r"\\%", text)
    return re.sub(r"^(?:negative|minus|-) *", "-", " ".join(text.split()))


def _numerals(text: str) -> str:
    """math-verify adds numbers that stand side by side, splits `x = 1,000` at the comma, and takes `1e-3` for e - 3."""
    separator = "[, ]" if re.fullmatch(r"[^()\[\]]*", text) and r"\{" not in text else " "
    grouped = rf"(?<![\d.,_^])[1-9]\d{{0,2}}({separator})\d{{3}}(?:\1\d{{3}})*(?!,?\d)"
    text = re.sub(grouped, lambda found: found[0].replace(found[1], ""), text)
    text = re.sub(r"(?<![\w.^/])(\d+) (?:and )?(\d+)/(\d+)", r"\1\\frac{\2}{\3}", text)
    text = re.sub(r"(\d*)\.(\d*)\\overline\{(\d+)\}(?!\d)", _repeating, text)
    text = re.sub(rf"(?<=[\d}})]) ({'|'.join(_SCALES)})\b", lambda found: rf"\times10^{{{_SCALES[found[1]]}}}", text)
    text = re.sub(r"(?<![\d.])(?![2-9]e[-+]\d\b)(\d*\.?\d+)[eE]\+?(-?\d+)", r"(\1\\times10^{\2})", text)
    return re.sub(r"(\d*)\.(\d+) ?(?:\\times|\\cdot|\*) ?10\^(?:\{ ?(-?\d+) ?\}|(-?\d+))", _without_float, text)


def _repeating(found: re.Match[str]) -> str:
    whole, fixed, repeated = found.groups()
    numerator = int(whole + fixed + repeated) - int(whole + fixed or 0)
    return rf"\frac{{{numerator}}}{{{'9' * len(repeated)}{'0' * len(fixed)}}}"


def _without_float(found: re.Match[str]) -> str:
    return rf"{int(found[1] + found[2])}\times10^{{{int(found[3] or found[4]) - len(found[2])}}}"

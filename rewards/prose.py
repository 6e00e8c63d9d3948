"""Finding the value that a sentence states. The choice never looks at the reference."""

import itertools
import re
from collections.abc import Sequence

from .notation import ARITHMETIC, FUNCTIONS, MAX_CHARACTERS, as_latex, unstyled
from .retractions import denies

OR = r"(?:or|maybe|perhaps|possibly|alternatively)\b"

_DISPLAYED = re.compile(r"\$\$(?:(?!\$\$).){1,1000}\$\$|\\\[(?:(?!\\[\[\]]).){1,1000}\\\]", re.DOTALL)
_LAYOUT = re.compile(
    r"""^\#.*(?=\n) | ^\#+(?:\W*\d+[.):]\ .*)?  # A heading. With nothing below, it may be the answer.
    | ^```.* | ^[-=_*]{3,}$ | \bstep\ \d+\b | \\(?:begin|end)\{(?:align|equation)[a-z*]*\} | &(?=\ ?=)
    | (?<=\n)\**\d+[.)]\**\ (?=.) | \A1[.)]\ (?=(?s:.*)\n2[.)]\ )  # The numbers of a list.
    | <<[^<>\n]*>>  # GSM8K's calls to a calculator.""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_SENTENCE_END = re.compile(rf"(?:(?<!:)(?<!:\*\*)\n|(?<=[.?]) |(?<=\D!) |(?<=\.\*\*) )(?![(*]*{OR})", re.IGNORECASE)
_WORD = re.compile(rf"[-(*\"{{]*(?!{FUNCTIONS}\b)(?:[^\W\d_]{{2,}}|[aI]|I'\w+)(?:['\u2019/&-][^\W\d_]+)*[.,:;!?)*\"]*")
_UNSPACED = re.compile(r"(?:(?![百千万亿])[\u3001-\u9fff\uac00-\ud7af\uff01\uff0c\uff1a])+")
_EQUALS = re.compile(r"(?<![<>!])(?<!\\not)=|\\approx|≈")
_ASIDE = re.compile(rf" \((?!{OR})(?=[^()]*(?:\b[a-z]{{3}}|=))[^()]*\)")
_WORKING = re.compile(r"(\d[^\d()]*[a-z]{2}) \(\W*\d[\d.,]*(?: ?[-+*x/\u00d7÷] ?\$?\d[\d.,]*)+\)(?=\W*$|,? [a-z]{2})")
_REASON = re.compile(r",? (?:because|since) (?:(?!, | so )[^\n]){1,200}$")
_NEXT_NAME = re.compile(
    r"(?:[,;]| and\b)(?:(?!\b(?:so|then|thus|hence|therefore|we|giv\w+|means)\b)[^\d,;+*/-])*?(\w+) ?$"
)
_ASSIGNMENT = re.compile(r"\W*([a-zA-Z]+) ?= ?-?[\d.]+\W*")
_CHANGES_NEXT = re.compile(r"\b(?:than|twice|(?:root|half|square) of)$")
_CHANGES_LAST = re.compile(
    rf"(?:{ARITHMETIC}|and a half|or (?:more|less|fewer)|is not|(?:\w+ )?is (?:wrong|incorrect))\b"
)


def sentences(text: str) -> list[str]:
    """Headings and the numbers of steps are left out. A sentence that starts with "or" belongs to the one before."""
    text = _DISPLAYED.sub(lambda found: " ".join(found[0].split()), text)
    text = _LAYOUT.sub("", "\n".join(" ".join(line.split()) for line in text.splitlines()))
    text = re.sub(r"=>|[→⇒]|\\(?:implies|Rightarrow)\b|(?<!not )\b(?:equals|is equal to)\b", "=", text)
    text = "\n".join(filter(None, map(str.strip, text.splitlines())))
    return [" ".join(sentence.split()) for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def without_reason(sentence: str) -> str:
    """Of "58, because 20 + 38 = 58" or "58, not 57", the first part."""
    reason = r",? (?:because|since|as|which|where|when)\b|;(?! ?\d)"
    rejected = r"(?:,| and| but) not\b|,? (?:rather than|instead of|over(?= (?:option )?\(?[A-Z]\b))"
    return re.split(f"{reason}|{rejected}", sentence)[0]


def is_value(sentence: str) -> bool:
    """Whether it is mathematics, with at most a few words of units."""
    if len(sentence) > MAX_CHARACTERS or sum(bool(_WORD.fullmatch(word)) for word in sentence.split()) > 3:
        return False
    words = [word for word in as_latex(sentence).split() if _WORD.fullmatch(word)]
    return bool(re.search(r"\d|\\", sentence)) and set(words) <= {"and", "or"}


def is_bare(sentence: str) -> bool:
    """Whether it is a value, and no equation."""
    return is_value(sentence) and not _EQUALS.search(sentence)


def conclusion(text: str, earlier: Sequence[str] = ()) -> list[str]:
    """The values of the last sentence that has any. The last of a list of bare values is no conclusion."""
    found = [_REASON.sub(".", sentence) for sentence in sentences(text)]
    if len(found) == 1 and not re.search(r"\d", found[0]):
        return found
    while found and not re.search(r"\d|\\|π", found[-1]) and re.search(r"[.!?]\W*$", text[-9:]):
        found.pop()
    if not found:
        return []
    if len(found) > 1 and _are_listed(*found[-2:]):
        return found[-2:]
    values = stated(found[-1], [*earlier, *found[:-1]])
    if len(found) > 1 and re.fullmatch(r"\W*\d[\d,.]*\W*", found[0]):  # The answer first, and then the reasons.
        return [found[0], *values] if len(values) == 1 else found[:1]
    return values


def stated(sentence: str, earlier: Sequence[str] = ()) -> list[str]:
    """One value where the sentence singles one out, and otherwise all that it has."""
    if len(sentence) > MAX_CHARACTERS:
        return []
    sentence = _WORKING.sub(r"\1", _ASIDE.sub("", sentence))
    if re.search(rf"\d.*\b{OR}", sentence, re.IGNORECASE) and len(options := _alternatives(sentence)) > 1:
        return options
    *work, result = _EQUALS.split(sentence)
    values = _values(result)
    if listed := _listed(work):
        return [*listed, *values]
    if len(values) < 2:
        return [sentence] if work and is_value(sentence) and not re.search(r"\d", work[0]) else values
    if re.search(r"\d\W* (?:to|(?:\w+ )?and|\w{3,}s) \W*\d", result):  # A range, a list, or "2 hours 5 minutes".
        return values
    if len(bold := [v for part in re.findall(r"\*\*(.+?)\*\*", result) for v in _values(part)]) == 1:
        return bold
    if work and re.search(r"\d.*\b(?:so|then|thus|and|but|leaving|giving)\b.*\d", result):
        return values
    before = [each for each in earlier[-50:] if len(each) <= MAX_CHARACTERS]
    return _last_result(values, [*before, f"{' '.join(work)} = {values[0]}"] if work else before)


def _are_listed(first: str, second: str) -> bool:
    """Whether two sentences are bare values, or give one name two numbers."""
    names = [found[1] for sentence in (first, second) if (found := _ASSIGNMENT.fullmatch(sentence[:MAX_CHARACTERS]))]
    return (is_bare(first) and is_bare(second)) or (len(names) == 2 and names[0] == names[1])


def _listed(sides: list[str]) -> list[str]:
    """Of "x = 1, x = 2 and x = 3", split at each `=`, the values before the last. A "so" makes them mere working."""
    values: list[str] = []
    for before, side in itertools.pairwise(re.sub(r"_\{?\d\}?", "", side) for side in sides):
        name = _NEXT_NAME.search(side)
        if name and name[1].isalpha() and (len(name[1]) == 1 or before.lower().rstrip().endswith(name[1].lower())):
            values += _values(side[: name.start()])
        elif any(map(_WORD.fullmatch, side.split())):
            values = []
    return values


def _alternatives(sentence: str) -> list[str]:
    """The values on both sides of each "or". The same amount in another unit is no second answer."""
    parts = re.split(rf"\b{OR}", sentence, flags=re.IGNORECASE)
    if len(parts) == 2 and other_unit(*parts):
        return []
    return [value for part in parts for value in _values(_EQUALS.split(part)[-1])]


def other_unit(before: str, after: str) -> bool:
    """Whether the texts around an "or" give amounts of different things, as in "90 minutes, or 1.5 hours"."""
    first = re.search(r"\d\W* ([a-z]{2,}?)s?\W*$", unstyled(before))
    second = re.match(r"\W*[\d.,/]+\W* ([a-z]{2,}?)s?\b", unstyled(after))
    return bool(first and second and first[1] != second[1])


def _last_result(values: list[str], earlier: list[str]) -> list[str]:
    """In "So she eats 7 dozen in 4 weeks": the one just worked out, if the others only repeat earlier numbers."""
    equations = [sides[-1] for sentence in earlier if len(sides := _EQUALS.split(sentence)) > 1]
    result = [as_latex(value) for value in _values(equations[-1])[:1]] if equations else []
    known = {*result, *re.findall(r"\d+(?:\.\d+)?", " ".join(earlier).replace(",", ""))}
    said = {as_latex(value) for value in values}
    return result if result and result[0] in said and said <= known else values


def _values(sentence: str) -> list[str]:
    """The stretches of mathematics between words. One that the words around it deny or change comes back empty."""
    sentence = _UNSPACED.sub(" words ", re.sub(r"(?<=[^\W\d])(\"?:)", r"\1 ", unstyled(sentence)))
    sentence = re.sub(r"(?<![\d,] )\b(?:negative|minus) (?=\W?\d)", "-", sentence)
    sentence = re.sub(r"(?<=[\d}]) (hundred|thousand|[mb]illion|trillion|percent)\b", r"~\1", sentence)
    sentence = re.sub(r"\b([ckm]m|ft|in|yd|[a-z]{4,}) ?(?:\^\{?[23]\}?|[²³])", r"\1", sentence)
    runs = [
        (is_word, " ".join(run))
        for is_word, run in itertools.groupby(sentence.split(), lambda word: bool(_WORD.fullmatch(word)))
    ]
    values = []
    for (_, before), (is_word, run), (_, after) in zip([(0, ""), *runs], runs, [*runs[1:], (0, "")], strict=False):
        if not is_word and re.search(r"\d|\\[a-z]|[π½]|\$.+\$|\\\(", run):
            changed = denies(before) or _CHANGES_NEXT.search(before.strip("*")) or _CHANGES_LAST.match(after)
            values.append("" if changed else trimmed(run))
    return values


def trimmed(run: str) -> str:
    """Without the sentence's punctuation, and brackets that open or close elsewhere in it."""
    run = run.strip(",;:>| ").rstrip(".?")
    if run.count("}") > run.count("{"):
        run = run.removesuffix("}")
    opened, closed = (len(re.findall(pattern, run)) for pattern in (r"(?<!\\)[(\[]", r"(?<!\\)[)\]]"))
    return run if opened == closed else run.strip("( ") if opened > closed else run.removesuffix(")")

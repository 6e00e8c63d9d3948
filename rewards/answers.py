"""Finding the answer that a reply marks as final. Every search takes linear time, whatever the policy wrote."""

import re

from .notation import MAX_CHARACTERS
from .prose import OR, conclusion, is_value, other_unit, sentences, stated, trimmed

_BRACES = re.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]")
_LINE_LABEL = re.compile(r"^####|\banswer\**(?: is\b:?|:)", re.IGNORECASE | re.MULTILINE)
LABEL = re.compile(
    r"""(?P<hashes>(?<!\#)\#{4}(?!\#)(?![ *]*+(?:[^\W\d]|\d++[.):][ *]).*+\n\s*+\S))  # Not a heading, with text below.
    | (?P<verb>\banswer[*}]*+(?:\ to\ (?:the|this|your)\ \w++)?\ (?:is|(?:would|should|must|will)\ be)\b)
    | \banswer[*"}]*+\ ?[:=]
    | ^[#* ]*+(?:final\ )?answer[* ]*+$
    | ^(?-i:A):(?=.*+\s*+\Z)""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_REASON = re.compile(r",? (?:because|since|as|which|where|when|(?:and )?not)\b|;")
_VALUE = r"(?:[-$]|\\[($])*(?:\d[\d,./]*+(?:\\?%)?|\\[dt]?frac\{\d+\}\{\d+\})"
_OR_AFTER = re.compile(rf"((?:[\W]|[a-z]+\b){{0,8}}?)(?:{OR}[ ,]*)+(?:it is |it's |it could be )?({_VALUE}.*)", re.I)
_OR_BEFORE = re.compile(rf"(?<![\w^=/{{}}.,+*-])({_VALUE})((?:\W| [a-z]+)*?) (?:{OR}[ ,]*)+\W*$", re.IGNORECASE)


def marked_answer(text: str) -> str | None:
    """As text: what is in `<answer>` tags, in `\\boxed{}`, or on the line of the last `####` or "answer is"; else None.

    Tags or boxes that disagree are a hedge, and give the empty answer.
    """
    if answers := enclosed(text):
        return answers[0] if len(answers) == 1 else ""
    if labels := list(_LINE_LABEL.finditer(text)):
        line = text[labels[-1].end() :].lstrip("* \n").partition("\n")[0]
        return line.strip().removesuffix(".").strip("* ")
    return None


def final_values(text: str) -> list[str]:
    """Every value that a reply gives as its answer. It is right only if all of them are, so a hedge earns nothing."""
    if tags := _tags(text):
        values = [value for tag in tags for value in _final_values(tag) or [""]]
    else:
        values = _final_values(text)
    return list(dict.fromkeys(value if len(value) <= MAX_CHARACTERS else "" for value in values))


def enclosed(text: str) -> list[str]:
    """The distinct contents of the `<answer>` tags, else of the boxes."""
    tags = _tags(text)
    boxes = [[part[start:stop].strip() for _, start, stop in _boxes(part)] for part in tags or [text]]
    found = [each for tag, inner in zip(tags, boxes, strict=True) for each in inner or [tag]] if tags else boxes[0]
    return list(dict.fromkeys(found))


def _final_values(text: str) -> list[str]:
    if boxes := _boxes(text):
        return [text[start:stop].strip() for _, start, stop in boxes] + _beside(text, boxes[-1])
    if not (labels := list(LABEL.finditer(text))):
        return conclusion(text)
    label = labels[-1]
    before, rest = text[: label.start()], text[label.end() :].lstrip("*:} ")
    first = _REASON.split(next(iter(sentences(rest)), ""))[0].rstrip("# ")
    if hedge := re.search(rf"({_VALUE})\W* {OR}[a-z ]*$", before[-80:], re.IGNORECASE):
        return [hedge[1], first]
    if label["hashes"] or not re.search(r"\d|\\", rest) or (is_value(first) and not re.search(r"\d.*=", first)):
        return [trimmed(first)]
    if label["verb"] or "final" in text[max(0, label.start() - 8) : label.end()].lower():
        return stated(first, sentences(before)) or conclusion(rest)
    return conclusion(rest, sentences(before))  # A whole solution may follow "Answer:".


def _beside(text: str, box: tuple[int, int, int]) -> list[str]:
    """A number that is offered with "or" just before or after the box."""
    opening, _, stop = box
    values = []
    after = _OR_AFTER.match(text[stop + 1 : stop + 100])
    if after and not other_unit("0" + after[1], after[2]):
        values += stated(after[2].partition(". ")[0])[:1]
    before = _OR_BEFORE.search(text[max(0, opening - 60) : opening])
    if before and not other_unit("0" + before[2], "0" + text[stop + 1 : stop + 30]):
        values.append(before[1])
    return values


def _tags(text: str) -> list[str]:
    """One that never closes is empty."""
    pieces = [piece.partition("</answer>") for piece in text.split("<answer>")[1:]]
    return [content.strip() if closed else "" for content, closed, _ in pieces]


def _boxes(text: str) -> list[tuple[int, int, int]]:
    """Where each box opens, and where its content starts and stops.

    One that never closes is empty. One written empty only quotes the instructions, and is left out.
    """
    boxes, depth, opening, start = [], 0, 0, 0
    for token in _BRACES.finditer(text):
        opens = token[0].startswith(("\\boxed", "\\fbox"))
        if opens and not depth:
            depth, opening, start = 1, token.start(), token.end()
        elif depth and (opens or token[0] == "{"):
            depth += 1
        elif depth and token[0] == "}":
            depth -= 1
            if not depth and text[start : token.start()].strip():
                boxes.append((opening, start, token.start()))
    return [*boxes, (opening, start, start)] if depth else boxes

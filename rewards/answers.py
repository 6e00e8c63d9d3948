"""Finding the values that a reply gives as its final answer."""

import re

from .marks import Box, Label, boxes, last_label, tags
from .notation import MAX_CHARACTERS
from .prose import OR, conclusion, is_bare, is_value, other_unit, sentences, stated, trimmed, without_reason
from .retractions import denies, standing

_VALUE = r"(?:[-$]|\\[($])*(?:\d[\d,./]*+(?:\\?%)?|\\[dt]?frac\{\d+\}\{\d+\})"
_OR_VALUE = re.compile(rf"((?:\W|[a-z]+\b){{0,8}}?)(?:{OR}[ ,]*)+(?:it(?:'s| is| could be) )?({_VALUE}.*)", re.I)
_VALUE_OR = re.compile(rf"(?<![\w^=/{{}}.,+*-])({_VALUE})((?:\W| [a-z]+)*?) (?:{OR}[ ,]*)+(?:the )?\W*$", re.I)
_RELATIVE = re.compile(rf"\W*{_VALUE}\W* (?:\w+ than|times (?:the|as))\b")
_GOES_ON = re.compile(r"\W*(?:so|therefore|thus|hence|however|but|instead)\b", re.IGNORECASE)


def final_values(text: str) -> list[str]:
    """A reply is right only if all of them are, so a hedge earns nothing."""
    return [value if len(value) <= MAX_CHARACTERS else "" for value in standing(text, _values)]


def is_marked(text: str) -> bool:
    return bool(tags(text) or boxes(text) or last_label(text))


def _values(text: str) -> list[str]:
    if found := boxes(text):
        later = last_label(text.rpartition("\\boxed")[2].partition("}")[2]) if "\\boxed" in text else None
        restated = [value for value in _labelled(later) if is_bare(value)] if later and later.final else []
        return [*(box.content for box in found), *_offered_beside(found[-1]), *restated]
    if label := last_label(text):
        if label.final and denies(label.before):
            return []
        return [*_labelled(label), *_offered_before(label), *_concluded_after(label)]
    return conclusion(text)


def _labelled(label: Label) -> list[str]:
    first, second, *_ = [*sentences(label.after), "", ""]
    first = without_reason(first).rstrip("# ")
    if _RELATIVE.match(first):  # "18 less than the total" is not 18.
        return [""]
    if label.hashes or not re.search(r"\d|\\", label.after) or (is_value(first) and not re.search(r"\d.*=", first)):
        return [trimmed(first), *([second] if re.fullmatch(rf"{_VALUE}\W*", second) else [])]
    earlier = sentences(label.before)
    at_once = label.final or (re.search(r"\d", label.before) and re.match(rf"\W*{_VALUE} [a-z]{{2}}", first))
    return (at_once and stated(first, earlier)) or conclusion(label.after, earlier) or [""]


def _offered_before(label: Label) -> list[str]:
    """A number before "or the answer is", or under another label just before. After a "No, wait", it is withdrawn."""
    hedge = _VALUE_OR.search(label.before[-80:])
    if not hedge and (previous := last_label(label.before[-80:])):
        hedge = re.fullmatch(rf"\s*({_VALUE})(?: [a-z]+)?\W*(?:the\W*)?(?:final\W*)?", previous.after, re.IGNORECASE)
    return [hedge[1]] if hedge else []


def _concluded_after(label: Label) -> list[str]:
    """The one value of a later "So she makes 14", with which a labelled answer must agree."""
    later = [stated(sentence) for sentence in sentences(label.after)[1:][-1:] if _GOES_ON.match(sentence)]
    return [values[0] for values in later if len(values) == 1]


def _offered_beside(box: Box) -> list[str]:
    """A number that is offered with "or" just before or after the box."""
    values = []
    if (after := _OR_VALUE.match(box.after)) and not other_unit("0" + after[1], after[2]):
        values += stated(after[2].partition(". ")[0])[:1]
    if (before := _VALUE_OR.search(box.before)) and not other_unit("0" + before[2], "0" + box.after):
        values.append(before[1])
    return values

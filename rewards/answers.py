"""Finding the values that a reply gives as its final answer."""

import re

from .marks import Box, Label, boxes, last_label, tags
from .notation import MAX_CHARACTERS
from .prose import OR, conclusion, is_value, other_unit, sentences, stated, trimmed, without_reason

_VALUE = r"(?:[-$]|\\[($])*(?:\d[\d,./]*+(?:\\?%)?|\\[dt]?frac\{\d+\}\{\d+\})"
_OR_VALUE = re.compile(rf"((?:\W|[a-z]+\b){{0,8}}?)(?:{OR}[ ,]*)+(?:it(?:'s| is| could be) )?({_VALUE}.*)", re.I)
_VALUE_OR = re.compile(rf"(?<![\w^=/{{}}.,+*-])({_VALUE})((?:\W| [a-z]+)*?) (?:{OR}[ ,]*)+(?:the )?\W*$", re.I)


def final_values(text: str) -> list[str]:
    """A reply is right only if all of them are, so a hedge earns nothing."""
    values = [value for tag in tags(text) for value in _values(tag) or [""]] or _values(text)
    return list(dict.fromkeys(value if len(value) <= MAX_CHARACTERS else "" for value in values))


def is_marked(text: str) -> bool:
    return bool(tags(text) or boxes(text) or last_label(text))


def _values(text: str) -> list[str]:
    if found := boxes(text):
        return [*(box.content for box in found), *_offered_beside(found[-1])]
    if label := last_label(text):
        hedge = _VALUE_OR.search(label.before[-80:])
        return [*_labelled(label), *([hedge[1]] if hedge else [])] if label.after else []
    return conclusion(text)


def _labelled(label: Label) -> list[str]:
    first = without_reason(next(iter(sentences(label.after)), "")).rstrip("# ")
    if label.hashes or not re.search(r"\d|\\", label.after) or (is_value(first) and not re.search(r"\d.*=", first)):
        return [trimmed(first)]
    earlier = sentences(label.before)
    return (label.final and stated(first, earlier)) or conclusion(label.after, earlier) or [""]


def _offered_beside(box: Box) -> list[str]:
    """A number that is offered with "or" just before or after the box."""
    values = []
    if (after := _OR_VALUE.match(box.after)) and not other_unit("0" + after[1], after[2]):
        values += stated(after[2].partition(". ")[0])[:1]
    if (before := _VALUE_OR.search(box.before)) and not other_unit("0" + before[2], "0" + box.after):
        values.append(before[1])
    return values

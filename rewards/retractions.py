"""Answers that a reply denies, or takes back."""

import re
from collections.abc import Callable

from .marks import tags

NOT = r"(?:\b(?:not|cannot|never|unlikely|false[ ]that)|n['\u2019]t)\b"

_DOUBT = re.compile(
    r"""(?:^|(?<=[.!?,;$*})\u2014-]))\ ?[(*]{0,3}(?:(?:but|oh|ah)\ )?(?:
        (?:wait|actually|oops|hold\ on|sorry|correction|scratch\ that|on\ second\ thoughts?)\b | no(?=[,.!:]\ \w)
    )
    | \b(?:th(?:at|is)(?:\ answer)?(?:['\u2019]s|\ is|\ was)?|I\ was)
      \ (?:wrong|incorrect|(?:not|isn.t)\ (?:right|correct))\b
    | \b(?:I\ (?:forgot|mis(?:read|calculated|counted))|(?:my|I\ made\ an?)\ (?:mistake|error))\b
    | \blet(?:\ me|'s)\ re-?(?:check|compute|calculate|consider|do|think)\b""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_DENIAL = re.compile(
    rf"""{NOT}(?:
        (?:\ (?!(?:is|are|was|were|so|but|and|then)\b)[a-z]+)*  # "Those who did not pass are 18" denies nothing.
        | \ (?:think|believe|sure|true|say|mean)(?:\ [a-z']+)*
    )\Z""",
    re.IGNORECASE | re.VERBOSE,
)


def standing(text: str, read: Callable[[str], list[str]]) -> list[str]:
    """What `read` finds in each of a reply's `<answer>` tags, or else in all of it. Finding nothing gives "".

    A doubt, such as "Wait" or "that is wrong", takes back what came before: the answer must be given again after it.
    """
    parts = tags(text) or [text]
    for part in dict.fromkeys([*parts, text.rpartition("</answer>")[2]]):
        if doubts := list(_DOUBT.finditer(part)):
            parts.append(part[doubts[-1].end() :].lstrip(",.!: "))
    return list(dict.fromkeys(answer for part in parts for answer in read(part) or [""]))


def denies(words: str) -> bool:
    """Whether the words before an answer deny it, as "she does not make" and "I don't think it is" do."""
    return bool(_DENIAL.search(words[-200:].replace("*", "").rstrip(" ")))

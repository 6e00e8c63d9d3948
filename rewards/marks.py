"""The ways to mark an answer: tags, boxes and labels. Every search takes linear time, whatever the policy wrote."""

import re
from dataclasses import dataclass

WRONG = r"\b(?:wrong|incorrect|worst|tempting|mistake|misconception|distractor|eliminated?|ruled? out)\b"

_BRACES = re.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]")
_LABEL = re.compile(
    r"""(?P<hashes>(?<!\#)\#{4}(?!\#)(?![ *]*+(?:[^\W\d]{2}|\d++[.):][ *]).*+\n\s*+\S))  # No heading, with text below.
    | (?P<final>\bfinal\ )?\banswer[*"}]*+(?:
        (?P<verb>(?:\ to\ (?:the|this|your)\ \w++)?\ (?:is|(?:would|should|must|will)\ be)\b) | \ ?[:=]
    )
    | ^[#* ]*+(?P<final_heading>final\ )?answer[* ]*+$
    | ^(?-i:A):(?=.*+\s*+\Z)""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_OTHER_ANSWER = re.compile(
    rf"(?:\b(?:of|if|whether|unless|suppose|assume|twice|times)(?: that)? (?:the|my|our)|{WRONG}) $", re.IGNORECASE
)
_LINE_LABEL = re.compile(r"^####|\banswer\**(?: is\b:?|:)", re.IGNORECASE | re.MULTILINE)
_CONTEXT = 100


@dataclass(frozen=True)
class Box:
    """What is in `\\boxed{}`, and a little of the text on each side."""

    before: str
    content: str
    after: str


@dataclass(frozen=True)
class Label:
    """The answer follows a `final` one at once. After a plain "Answer:" may come a whole solution."""

    before: str
    after: str
    hashes: bool
    final: bool


def tags(text: str) -> list[str]:
    """The contents of `<answer>` tags. One that never closes is empty."""
    pieces = [piece.partition("</answer>") for piece in text.split("<answer>")[1:]]
    return [content.strip() if closed else "" for content, closed, _ in pieces]


def boxes(text: str) -> list[Box]:
    """One that never closes is empty. One written empty only quotes the instructions, and is left out."""
    text = re.sub(r"\\boxed (-?\d+(?:\.\d+)?)", r"\\boxed{\1}", text)
    found, depth, opening, start = [], 0, 0, 0
    for token in _BRACES.finditer(text):
        opens = token[0].startswith(("\\boxed", "\\fbox"))
        if opens and not depth:
            depth, opening, start = 1, token.start(), token.end()
        elif depth and (opens or token[0] == "{"):
            depth += 1
        elif depth and token[0] == "}":
            depth -= 1
            if not depth and (content := text[start : token.start()].strip()):
                before, after = text[max(0, opening - _CONTEXT) : opening], text[token.end() : token.end() + _CONTEXT]
                found.append(Box(before, content, after))
    return [*found, Box("", "", "")] if depth else found


def last_label(text: str) -> Label | None:
    """The last `####`, "answer is", "Answer:" or heading "Answer", or an `A:` on the last line.

    "Half of the answer is", "if the answer is" and "a wrong answer is" are no labels.
    """
    labels = [
        label
        for label in _LABEL.finditer(text)
        if not (label["verb"] and _OTHER_ANSWER.search(text, max(0, label.start() - _CONTEXT), label.start()))
    ]
    if not labels:
        return None
    last = labels[-1]
    final = any(last.group("final", "verb", "final_heading"))
    return Label(text[: last.start()], text[last.end() :].lstrip("*:} "), bool(last["hashes"]), final)


def marked_text(text: str) -> str | None:
    """What is in tags, in boxes, or on the line of the last `####` or "answer is"; else None.

    Tags or boxes that disagree are a hedge, and give the empty answer.
    """
    answers = {answer for tag in tags(text) for answer in [box.content for box in boxes(tag)] or [tag]}
    if answers := answers or {box.content for box in boxes(text)}:
        return answers.pop() if len(answers) == 1 else ""
    if labels := list(_LINE_LABEL.finditer(text)):
        line = text[labels[-1].end() :].lstrip("* \n").partition("\n")[0]
        return line.strip().removesuffix(".").strip("* ")
    return None

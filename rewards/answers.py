"""Finding the one answer in a reply. Every search takes linear time, whatever the policy wrote."""

import re

_LABEL = re.compile(r"^####|\banswer\**(?: is\b:?|:)", re.IGNORECASE | re.MULTILINE)
_BRACES = re.compile(r"\\boxed ?\{|\\.|[{}]")


def marked_answer(text: str) -> str | None:
    """What is in `<answer>` tags, in `\\boxed{}`, or on the line of the last `####` or "answer is"; else None.

    Tags or boxes that disagree are a hedge, and give the empty answer.
    """
    if "<answer>" in text:
        pieces = [piece.partition("</answer>") for piece in text.split("<answer>")[1:]]
        inner = _agreed([content if closed else "" for content, closed, _ in pieces])
        return _agreed(_boxes(inner) or [inner])
    if boxes := _boxes(text):
        return _agreed(boxes)
    if labels := list(_LABEL.finditer(text)):
        line = text[labels[-1].end() :].lstrip("* \n").partition("\n")[0]
        return line.strip().removesuffix(".").strip("* ")
    return None


def _agreed(answers: list[str]) -> str:
    distinct = {answer.strip() for answer in answers}
    return distinct.pop() if len(distinct) == 1 else ""


def _boxes(text: str) -> list[str]:
    boxes, depth, start = [], 0, 0
    for token in _BRACES.finditer(text):
        if token[0].startswith("\\boxed") and not depth:
            depth, start = 1, token.end()
        elif depth and (token[0] == "{" or token[0].startswith("\\boxed")):
            depth += 1
        elif depth and token[0] == "}":
            depth -= 1
            if not depth:
                boxes.append(text[start : token.start()])
    return boxes

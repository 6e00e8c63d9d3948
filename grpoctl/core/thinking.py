"""The marks with which some families set their thinking apart, and reading them as <think> tags."""

import re
from dataclasses import dataclass

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class Marks:
    """What stands before a thought, after it, and before the text of a reply."""

    opening: str
    closing: str
    reply: str = ""


GPT_OSS = Marks("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>")
GEMMA = Marks("<|channel>thought\n", "<channel|>")
MISTRAL = Marks("[THINK]", "[/THINK]")
OWN_MARKS = (GPT_OSS, GEMMA, MISTRAL)

# A header that is cut short is matched too, so that a stream never sends one as text.
_CHANNEL = re.compile(
    r"<\|channel\|>(?:(analysis)|final|commentary)<\|message\|>(.*?)(<\|end\|>|\Z)"
    r"|<\|start\|>\w*|<\|channel\|>\w*\Z",
    re.DOTALL,
)
_OPENING = re.compile(r"\s*(?:(<\|channel>(?:thought\n?|\w*\Z))|\[THINK\])")


def with_tags(content: str, in_thought: bool) -> str:
    """A reply with its thinking in tags. A family's own marks count only where they begin it."""
    if in_thought:
        return THINK + (content if END_THINK in content else content.replace(GEMMA.closing, END_THINK, 1))
    if content.startswith("<|channel|>"):
        return _CHANNEL.sub(lambda m: THINK + m[2] + END_THINK * bool(m[3]) if m[1] else m[2] or "", content)
    if opening := _OPENING.match(content):
        return THINK + content[opening.end() :].replace((GEMMA if opening[1] else MISTRAL).closing, END_THINK, 1)
    return content

"""Finding the patches in a text, so that a page can show them as diffs."""

import difflib
import re

Block = dict[str, str]

_PATCH = re.compile(
    r"^(?:diff --git .*\n(?:(?:index|new file|deleted file|old mode|new mode|similarity|rename) .*\n)*)?"
    r"--- .*\n\+\+\+ .*\n(?:@@ .*(?:\n|\Z)(?:[ +\\].*(?:\n|\Z)|-(?!-- .*\n\+\+\+ ).*(?:\n|\Z)|\n(?=[ +-]))*)+",
    re.MULTILINE,
)
_EDIT = re.compile(r"<parameter=old_str>(.*?)</parameter>\s*<parameter=new_str>(.*?)</parameter>", re.DOTALL)


def blocks(text: str) -> list[Block]:
    """`text` and `diff` blocks that join up to the text. An editor's replacement is followed by its own `edit`."""
    found: list[Block] = []
    at = 0
    for patch in _PATCH.finditer(text):
        found += [{"kind": "text", "text": text[at : patch.start()]}, {"kind": "diff", "text": patch[0]}]
        at = patch.end()
    found.append({"kind": "text", "text": text[at:]})
    found += [{"kind": "edit", "text": _edit(*edit.groups())} for edit in _EDIT.finditer(text)]
    return [block for block in found if block["text"]]


def _edit(old: str, new: str) -> str:
    return "\n".join(list(difflib.unified_diff(old.splitlines(), new.splitlines(), lineterm=""))[3:])

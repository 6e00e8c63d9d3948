import difflib

from hypothesis import given
from hypothesis import strategies as st

from grpoctl.reporting.transcripts import blocks, clipped

FIRST = "".join(difflib.unified_diff(["a\n", "\n", "b\n"], ["a\n", "\n", "c\n"], "a/one.py", "b/one.py"))
SECOND = "diff --git a/two b/two\nnew file mode 100644\n--- /dev/null\n+++ b/two\n@@ -0,0 +1 @@\n+new\n"


def kinds(text):
    return [(block["kind"], block["text"]) for block in blocks(text)]


def test_each_files_patch_is_set_apart_from_the_text_around_it():
    expected = [("text", "Try:\n"), ("diff", FIRST), ("diff", FIRST), ("diff", SECOND), ("text", "Done.")]
    assert kinds(f"Try:\n{FIRST}{FIRST}{SECOND}Done.") == expected


def test_a_list_is_no_patch():
    assert kinds("--- Plan\n- one\n+ two\n") == [("text", "--- Plan\n- one\n+ two\n")]


def test_an_editors_replacement_is_followed_by_its_diff():
    call = "<parameter=old_str>a\nb</parameter>\n<parameter=new_str>a\nc</parameter>"
    assert kinds(call) == [("text", call), ("edit", " a\n-b\n+c")]


@given(st.integers(2, 400))
def test_a_patch_that_is_cut_stays_a_patch_and_says_how_much_is_missing(limit):
    patch = SECOND + "+a line\n" * 100
    *_, last = pieces = clipped(blocks(f"Try:\n{patch}"), limit)
    (gap,) = (piece["text"] for piece in pieces if piece["kind"] == "gap")
    size = sum(len(piece["text"]) for piece in pieces) - len(gap)
    assert size <= limit and gap == f"[{len(patch) + 5 - size} characters left out]"
    assert last["kind"] == "gap" or (last["kind"], set(last["text"].splitlines())) == ("diff", {"+a line"})

import pytest
from grpoctl.rewards.choice import Choice


def paid(reference, replies):
    scores = Choice()(completions=replies, answer=[reference] * len(replies))
    return [reply for reply, score in zip(replies, scores, strict=True) if score]


REPLIES = [
    "@",
    "@.",
    "(@)",
    "**@**",
    "@) a moss",
    "@. A moss",
    "Answer: @: a moss",
    "@) Both A and B",
    "@) It is not a plant",
    "@\n\nA moss has no roots, and I know that.",
    "Option @",
    "@ is correct.",
    r"\boxed{@}",
    r"\boxed{\text{@}}",
    r"\boxed{\textbf{(@)}\ 7}",
    r"So it is $\boxed{\mathrm{(@)}~\frac{1}{2}}$.",
    r"\boxed{@}, that is \boxed{(@)}",
    "<answer>@</answer>",
    "<answer>@) a moss</answer>",
    '{"answer": "@"}',
    "Mosses are plants.\n#### @",
    "Mosses are plants.\nA: @",
    "ANSWER: $@",
    "Answer: @) a moss",
    "Answer: @ (a moss)",
    "**Answer:** @ - vitamin E",
    "The answer is (@).",
    "The correct answer is option @, because (E) has roots.",
    "The correct answer is:\n\n**@. A moss**",
    "The answer is @, not E.",
    "The answer is @. A moss has no roots.",
    "Answer: @\nE) is wrong, as it has roots.",
    "The answer is E. No, wait. The answer is @.",
    "A) has roots.\nB) has seeds.\nC) has neither.\nSo the best choice is @.",
    "Answer: Mosses have no roots. So I choose @.",
    "<think>E?</think>@",
    "The right option is @, because it has no roots.",
    "The correct choice is @. Option E is a frequent mistake.",
    "The answer is @. Option E has roots.",
    "The answer is @.\nE) A fern has roots.",
    "The answer is @.\n- E) Fern: This is incorrect.",
    "@) Moss\n\nOption E is a plant with roots.",
    "@. Moss\nE is wrong, as it has roots.",
    "**@. Moss**\n\nAs for the others:\n- E) Ferns have roots.\n- B) Pines have seeds.",
    "The answer is @. A tempting answer is E.",
    "I'd pick @ rather than (E).",
    "I choose @ over option E.",
    "Many people pick E. It is @.",
    "It is a moss, which corresponds to option @.",
    "A) Ferns have roots.\nB) Pines have seeds.\nSo it is @.",
    "@ is correct. The tempting one is E.",
    "E) Fern: incorrect.\n@) Moss: correct.",
    "Option E has roots. I would go with (@).",
    "Answer: @. Wait, does it have roots? No, so it's @.",
]


@pytest.mark.parametrize("letter", "ACI")
def test_a_letter_is_paid_in_any_spelling_and_no_other_letter_is(letter):
    replies = [reply.replace("@", letter) for reply in REPLIES]
    assert set(replies) - set(paid(letter, replies)) == set()
    assert paid([other for other in "ABCEI" if other != letter], replies) == []


@pytest.mark.parametrize("letter", "AC")
def test_a_hedge_a_denial_or_a_stray_letter_earns_nothing(letter):
    replies = [
        "",
        "A C",
        "AC",
        "A, C",
        "a or c",
        "A/C",
        "(A) and (C)",
        "A\nC",
        "A) a fern\nC) a moss",
        "A) a fern or C) a moss",
        "It is A or C.",
        "It is A. Or maybe C.",
        "Answer: A\nC",
        "Answer:\nA. A fern\nC. A moss",
        "The answer is A or C.",
        "The answer is either (A) or (C).",
        "The answer is A or the answer is C.",
        r"\boxed{A} \boxed{C}",
        r"\boxed{A, C}",
        r"\boxed{A} or C",
        r"A or \boxed{C}",
        r"\boxed{C",
        "<answer>A</answer><answer>C</answer>",
        "The answer is not C.",
        "The answer is not (C).",
        "Option C is wrong.",
        "It cannot be C.",
        "Answer: A moss",
        "A: I wonder.\nIt is hard.",
        "The answer is a moss.",
        "A moss has vitamin C.",
        "<think>The answer is C.",
        "Answer: A. Wait, actually it's C.",
        "\\boxed{A}\nOops, I misread. It is C.",
        "<answer>C</answer> Sorry, that is wrong.",
        "I don't think the answer is C.",
        "If the answer is C, it has roots.",
        "Answer: Option C is wrong.",
        "C) is wrong.",
        "Option C is a plant with roots.",
        "A is correct. C is also correct.",
        "The best options are A and C.",
        "I pick A, C.",
        "The worst option is C.",
        "The answer is A. So I choose C.",
        "It could be A. It could be C.",
    ]
    assert paid(letter, replies) == []


def test_a_reference_is_a_letter_in_any_spelling():
    assert all(paid(reference, ["B", "C"]) == ["B"] for reference in ("b", "(B)", "B) a moss", r"\text{(B)}", ["B"]))


@pytest.mark.parametrize("reference", [1, "2", "a moss", "A, C", "", {"letter": "B"}])
def test_any_other_reference_is_an_error(reference):
    with pytest.raises(ValueError, match="not one option's letter"):
        paid(reference, ["B"])


@pytest.mark.parametrize("index", [2, "2", 2.0])
def test_an_index_counts_from_where_the_user_says(index):
    scores = [Choice(index_from=first)(completions=["B", "C", "2"], answer=[index] * 3) for first in (0, 1)]
    assert scores == [[0, 1, 0], [1, 0, 0]]
    with pytest.raises(ValueError, match=r"--reward-arg choice\.index_from=0"):
        paid(index, ["B"])


@pytest.mark.parametrize(("first", "index"), [(0, 2), (1, 0)])
def test_an_index_outside_the_options_shows_the_wrong_start(first, index):
    row = {"answer": index, "choices": ["fern", "moss"]}
    Choice(index_from=1 - first).check_row(row)
    with pytest.raises(ValueError, match=f"index_from={first}"):
        Choice(index_from=first).check_row(row)

"""`numeric` and `math` pay the right answer however it is written, and no other."""

import random
from fractions import Fraction

import pytest
from grpoctl.rewards.matching import Math, Numeric

both = pytest.mark.parametrize("rule", [Numeric(), Math()], ids=["numeric", "math"])


def misgraded(rule, reference, right=(), wrong=()):
    replies = [*right, *wrong]
    scores = rule(completions=replies, answer=[reference] * len(replies))
    return [reply for reply, score in zip(replies, scores, strict=True) if score != (reply in right)]


def boxed(answers):
    return [rf"\boxed{{{answer}}}" for answer in answers.split(" | ") if answers]


@both
def test_the_final_answer_is_found(rule):
    right = [
        "64",
        "**64**",
        '{"answer": 64}',
        '```json\n{"total": 64}\n```',
        "40 + 24 makes 64 plums\nA: 64",
        "40 + 24 = <<40+24=64>>64\n#### 64",
        "That makes 40 + 24. #### 64",
        "#### 64\nI checked it 2 times.",
        "#### Step 1: add\n40 + 24\n#### Step 2: conclude\nHe has 64 plums.",
        "#### 1. Add\n40 + 24\n#### 2. Conclude\nHe has 64 plums.",
        "Add 40 and 24. The answer is:\n\\[\n64\n\\]",
        "Add 40 and 24.\n### Final Answer\n$$\n64\n$$",
        "Add 40 and 24.\n**Final Answer:**\n\n**64 plums**",
        "Final Answer: The final answer is $64$. I hope it is correct.",
        "The answer is 64. That is 24 more than before.",
        "The answer is 64, because 40 + 24 is that.",
        "The answer is 64, not 46.",
        "The answer is 64 (that is, 40 + 24).",
        "The answer is 46. No, wait. The answer is 64.",
        "The answer is x = 64.",
        "Answer: He has 40 plums. He buys 24. So he has 64.",
        "Answer:\n1. He has 40 plums.\n2. He buys 24.\n3. He has 64 plums.",
        "**Answer:** He earns $64 a day.",
        "He earns $40 and then $24. So he earns \\$64.00 a day. Hope that helps!",
        "He has \\(40 + 24 = 64\\) plums.",
        "Total:\n\\[\n40 \\text{ plums} + 24 \\text{ plums} = 64 \\text{ plums}\n\\]",
        "Each week he eats 16, for 4 weeks. 16 * 4 = 64. So he eats 64 plums in 4 weeks.",
        "He eats 16 * 4 = 64 plums in 4 weeks.",
        "So in 4 weeks he eats **64** plums.",
        "I add 40 and 24.\n\n64",
        "It weighs 64kg.",
        "He is a 64-year-old man.",
        "Total:64",
        "Add 40 and 24.\n## 64",
        "64\n\nHe had 40 and bought 24.",
        "40 plums + 24 plums equals 64 plums.",
        "\\begin{align*}\nx &= 40 + 24 \\\\\n&= 64\n\\end{align*}",
        "Add 40 and 24.\nAnswer: 64 plums are left in his basket.\nHe ate 2.",
        "#### 64\nThe answer is: 64",
        r"So it is $\boxed 64$.",
        "一共有64个。",
        r"I will put it in \boxed{}. It is \boxed{64}.",
        r"\boxed{64}, that is \boxed{64.0}",
        r"So it takes \boxed{64} hours, or 3840 minutes.",
        r"It is $\frac{128}{2}$ or $\boxed{64}$.",
        "<answer>He has 64 plums.</answer>",
        "<answer>\n$\\boxed{64}$\n</answer>",
        "<think>Is it 46?</think>64",
        "He picks 64 plums a month (4 x 4 x 4).",
        "He has 64 plums, because 60 + 4 - 24 = 40.",
        "The number that he did not eat is 64.",
        "He does not eat any, so he has 64.",
        "He has 64 more than Ann.",
        "64 plums will not be eaten #### 64",
        "64 plums will not be eaten\nThe answer is 64",
        "x = 40 + 24, so x = 64.",
        "Since x = 40, we get y = 64.",
        "The first part of the answer is 40.\nAdding the rest gives 64.",
        "The answer is 64. Wait, let me check. 40 + 24 = 64.",
        "He has 46. Wait, I misread. He has 64.",
    ]
    assert misgraded(rule, "64", right) == []


@both
def test_a_number_that_is_not_the_answer_is_not_paid(rule):
    wrong = [
        "#### Step 3",
        "#### Step 1: add\n1 + 8\n#### Step 3: conclude\nHe has 9 plums.",
        "#### 3. Conclude\nHe has 9 plums.",
        "He has 9 plums.\nStep 3: conclude",
        "He has 9 plums.\n3. Conclude",
        "Answer: He has 3 plums. He buys 6. So he has 9.",
        "The answer is 9, because 1 + 2 = 3.",
        "The answer is not 3.",
        "It isn't 3.",
        "It is more than 3.",
        "It is 3 or more.",
        "It is negative 3.",
        "It is minus 3.",
        "It is the square root of 3.",
        "The answer is 3 squared.",
        "The answer is 3 and a half.",
        "The answer is 3 million.",
        "It costs $3 million in all.",
        "It is $3\\pi$.",
        "It is 3 pi.",
        "So x > 3.",
        "So x != 3.",
        "So x <= 3.",
        "1 + 2 = 3, so he has 6 in all.",
        "1 + 2 = 3, and so he keeps 2.",
        "181 / 60 = 3 hours and 1 minute.\nSo it takes 3 hours and 1 minute.",
        "9\n\nHe had 3.",
        "### 3. Conclude",
        "So 9 = 3 plums + 6 plums",
        "<think>The answer is 3.",
        "<think>So \\boxed{3}, but wait",
        "<think>\\boxed{3}</think>I do not know.",
        "\\boxed{3",
        "He does not have 3 plums.",
        "He won't ever pay $3.",
        "I don't think the answer is 3.",
        "I cannot tell, since all we know is that he has 3.",
        "The answer is 3 fewer than the total.",
        "The answer is 3 times the price.",
        "\\boxed{3 \\text{ more than Ann}}",
        "One part of the answer is 3.\nAdding the rest gives 9.",
        "The answer is 3. Wait, I forgot the 6 others. He has 9 plums.",
        "The answer is 3. He buys 6. So he has 9.",
        "\\boxed{3}\n\nActually, he has 9.",
        "<answer>3</answer> Oops, it is 9.",
        "3 plums is wrong.",
        "It is false that he has 3.",
        "The answer is 3. Let me recompute. 4 + 5 = 9.",
        "He has 3. That's wrong.",
        "He has 9 plums (27 / 3).",
    ]
    assert misgraded(rule, "3", wrong=wrong) == []


@both
@pytest.mark.parametrize("reference", ["17", "19"])
def test_a_hedge_earns_nothing(rule, reference):
    hedges = [
        "17 19",
        "17\n19",
        "1. 17\n2. 19",
        "17 plums\n19 plums",
        "17 or 19",
        "It is 17. Or 19.",
        "Maybe 17. Maybe 19.",
        "It is 17 plums or 19 plums.",
        "It is **17** or 19.",
        "It is 17 (or 19).",
        "10 + 7 = 17. 10 + 9 = 19. It is between 17 and 19.",
        "x = 17 or x = 19",
        "It may be n = 15, n = 17, n = 19.",
        "The roots are $x = 17$ and $x = 19$.",
        "So x_1 = 10 + 7 = 17; x_2 = 10 + 9 = 19.",
        "x = 17\nx = 19",
        "Total = 17, total = 19",
        "Answer: x = 17 and x = 19",
        "The answer is 17, 19.",
        "The answer is 17 or maybe 19.",
        "The answer is 17. Or perhaps 19.",
        "The answer is 17 or the answer is 19.",
        "#### 17 or 19",
        "Answer: 17\nAnswer: 19",
        "Answer: 17\n19",
        "The answer is 17. The answer is 19.",
        "The answer is 17; 19 is possible too.",
        "The answer is 17. Actually, it is 19.",
        r"\boxed{17}. No, the answer is 19.",
        "A: 17\nB: 19\nA: 17 or 19",
        r"\boxed{17} or 19",
        r"$\boxed{17}$ plums, or maybe $19$ plums",
        r"It is 17 or \boxed{19}.",
        r"\boxed{17} \boxed{19}",
        r"\boxed{17} or \boxed{19",
        "<answer>17</answer><answer>19</answer>",
        *boxed(r"17, 19 | 17 \text{ or } 19 | 17 \text{ or 19} | 17 = 19 | 17 \approx 19 | x = 17, x = 19 | 18 \pm 1"),
        *boxed(r"17 \\ 19 | 17\ (19) | 17 \quad 19 | 17-19 | 17/19"),
    ]
    assert misgraded(rule, reference, wrong=hedges) == []


@both
@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (
            "9",
            r"9.0 | 09 | +9 | \$9 | \text{9} | \mathbf{9} | 9^\circ | 9 \text{ m}^2 | 9\,\mathrm{m/s} | 9\% | n = 9"
            r" | 4 + 5 = 9 | \text{Total: } 9 | 9^{\circ}\text{C} | 9\text{th} | \text{9 plums} | 9 \text{ N}",
            r"-\$9 | - 9 | \$-9 | 9\pi | \sqrt{9} | 9^9 | 9! | x \neq 9 | x \ge 9 | 9x | 9t | 9i | 9\mathrm{i} | 9k"
            r" | 4 5 | 4(5) | (4)(5) | 2x = 9 | x^2 = 9 | 9 \text{ million} | \pm 9 | 9_{12} | 9.01 | 0,9 | \neg 9",
        ),
        ("-9", r"-\$9 | - 9 | \$-9 | −9 | (-9) | \text{negative 9} | -\frac{18}{2}", r"9 | --9"),  # noqa: RUF001
        (
            "2.25",
            r"2\frac{1}{4} | 2 1/4 | 2¼ | \dfrac94 | 9/4 | 2.250 | 225 \times 10^{-2} | 2.25e0",
            r"21/4 | 5.25 | 2.2 | -2\frac14 | 2(1/4)",
        ),
        ("-0.2", r"\frac{-1}{5} | \frac{1}{-5} | - \frac{1}{5} | -.2 | -20\% | -2e-01", r"\frac15 | -20"),
        (
            "1,234,000",
            r"1234000 | 1{,}234{,}000 | 1,\!234,\!000 | 1\,234\,000 | 1 234 000 | x = 1,234,000 | 1.234 \text{ million}"
            r" | 1.234 \times 10^6 | 1.234e6",
            r"1,234 | 1235 | 1.234",
        ),
        ("0.00000007", r"7 \times 10^{-8} | 7.0e-8 | 0.000000070", r"0 | 0.00000008 | 7 \times 10^{-9}"),
        ("0", r"0.0 | -0", r"0.00000007 | 10^{-30}"),
        ("1/3", r"0.333333 | 0.\overline{3} | \frac26", r"0.33 | 0.3333"),
        (r"35\%", r"35 | 0.35 | 35 \text{ percent}", r"3.5 | 3500"),
    ],
)
def test_a_number_counts_in_any_spelling_and_only_whole(rule, reference, right, wrong):
    assert misgraded(rule, reference, boxed(right), boxed(wrong)) == []


def test_numeric_does_not_pay_for_repeating_the_question():
    assert misgraded(Numeric(), 144, wrong=boxed(r"12 \times 12 | 12^2 | 100 + 44 | \frac{288}{4} \cdot 2")) == []


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (r"\frac{1}{7^{30}}", r"7^{-30}", r"\frac{1}{7^{31}} | 0"),
        (r"6.6 \times 10^{-34}", r"6.6e-34 | 66 \cdot 10^{-35}", r"1.1 \times 10^{-34} | 6.6 \times 10^{-27} | 0"),
        (r"(1, 0.00000002)", r"(1, 2 \times 10^{-8})", r"(1, 0.00000003) | (1, 0)"),
        (r"10^{-20} x", r"x / 10^{20}", r"10^{-21} x"),
        (r"6.02 \times 10^{23}", r"602 \times 10^{21} | 602000000000000000000000", r"6.03 \times 10^{23}"),
        (r"3:20 \text{ p.m.}", r"3:20 | 03:20 PM", r"6:40 | 3:20 \text{ a.m.} | 0.15"),
        ("3:4", r"6:8 | \frac34", "4:3"),
        (r"\text{north}", r"north | \text{North}", r"thorn | \text{south}"),
        ("PQR", r"\text{PQR}", "PRQ"),
        ("(odd, even)", r"(\text{odd}, \text{even})", "(dod, even) | (even, odd)"),
        ("R - r", "-r + R", "r - R | 0"),
        ("3t", r"t \cdot 3", "3 | 3s"),
        ("x + 2c", "2c + x", "x + 2"),
        (r"\frac{1}{6} abc", r"\frac{abc}{6}", r"\frac16"),
        ("31_4", "31_{4}", "31_5 | 31"),
        ("12", r"3(4) | 2\binom{4}{2} | 2^2 \cdot 3 | 3\sqrt{16}", "5(7)"),
        (r"\frac{\pi}{2}", r"\frac\pi2 | π/2 | pi/2 | 1.570796 | \frac{\pi}{2} \approx 1.57", "1.57 | 90"),
        (r"2\sqrt{3}", r"\sqrt{12} | √12 | 2*sqrt(3) | 2\sqrt3 \text{ m}", r"3\sqrt2"),
        ("x^2 - 1", "(x-1)(x+1) | x² - 1 | x**2 - 1 | f(x) = x^2 - 1", "x^2 + 1 | 2x - 1"),
        ("(2, 5)", r"\left( 2, 5 \right) | 2, 5 | (x, y) = (2, 5)", "(5, 2) | 5, 2 | [2, 5] | 2"),
        (r"[1, \infty)", r"x \ge 1 | x \in [1, \infty) | [1, ∞)", r"(1, \infty) | x > 1"),
        ("-1, 4", r"4, -1 | x = 4 \text{ or } x = -1 | \{-1, 4\}", "4 | -1, 4, 5 | (4, -1)"),
        ("x + y = 7", "y = 7 - x", "7"),
        ("y = 2x + 1", "y = 1 + 2x | 2x + 1", "y = 2x"),
        (r"\begin{pmatrix} 1/2 \\ 3 \end{pmatrix}", r"\begin{bmatrix} 0.5\\3 \end{bmatrix}", r"3"),
        (r"\text{(D)}", r"D | (D) | \textbf{(D)}", "B"),
    ],
)
def test_math_compares_meanings(reference, right, wrong):
    assert misgraded(Math(), reference, boxed(right), boxed(wrong)) == []


def test_math_reads_sentences():
    roots = [r"$\boxed{4}$ and $\boxed{-1}$", "The answer is $x = -1$ or $x = 4$.", "So the roots are $4$ and $-1$."]
    roots += ["The solutions are $x = 4$ and $x = -1$.", "Hence x = -1, x = 4."]
    assert misgraded(Math(), "-1, 4", roots, [r"\boxed{4}", r"\boxed{4}, \boxed{-1}, \boxed{0}"]) == []
    assert misgraded(Math(), "north", ["north", "It is 3 km. The answer is north."], ["The answer is south."]) == []
    assert misgraded(Math(), "xy - 1", ["So the area is $xy - 1$ square units."], ["So it is $-1$."]) == []


def spellings(value):
    """Of a fraction whose denominator divides 100."""
    size, top, bottom = abs(value), abs(value.numerator), value.denominator
    decimal = f"{float(size):,.2f}" if bottom > 1 else f"{top:,}"
    found = [decimal.replace(",", separator) for separator in ("", ",", "{,}", r",\!", r"\,")]
    found += [rf"\frac{{{2 * top}}}{{{2 * bottom}}}", f"{top}/{bottom}", rf"{size * 100} \times 10^{{-2}}"]
    found += [rf"\${found[1]}", f"{float(size):.12e}"]
    if bottom > 1 and size > 1:
        found += [rf"{top // bottom}\tfrac{{{top % bottom}}}{{{bottom}}}", f"{top // bottom} {top % bottom}/{bottom}"]
    return [sign + text for text in found for sign in (["-", "- ", "\u2212"] if value < 0 else [""])]


UNITS = ["", "", r" \text{ km}", r"\text{ cm}^2", " marbles", r"\ \mathrm{kg}"]
CHANGES = [r"@\pi", r"\sqrt{@}", r"x \neq @", "x > @", "@x", "(@)^{3}", "@ + 1", r"@ \text{ thousand}", "@ or 1000001"]
WORK = ["", "We have 12 + 30 = 42 at first.\n", "#### Step 1: count\nThere are 7.\n#### Step 2: finish\n"]
FRAMES = [
    r"\boxed{@}",
    r"So we get $\boxed{@}$.",
    "<answer>@</answer>",
    "#### @",
    "A: @",
    "**Answer:** @",
    "The answer is **@**.",
    "The final answer is \\(@\\). Thank you.",
    "### Final Answer:\n$$\n@\n$$",
    "The answer is:\n\\[\n@\n\\]",
    "Therefore she ends with @.",
]


@both
def test_right_and_wrong_answers_in_many_spellings(rule):
    rng = random.Random(0)

    def reply(value, change="@"):
        answer = change.replace("@", rng.choice(spellings(value))) + rng.choice(UNITS)
        return rng.choice(WORK) + rng.choice(FRAMES).replace("@", answer)

    mistakes = []
    for _ in range(60):
        top = rng.choice([-1, 1]) * rng.randrange(101, 10 ** rng.randint(3, 7))
        value = Fraction(top, rng.choice([1, 1, 2, 4, 25, 100]))
        others = [-value, value + 1, value * 10, value + Fraction(1, 100)]
        wrong = [reply(rng.choice(others)), reply(value, rng.choice(CHANGES))]
        mistakes += misgraded(rule, rng.choice(spellings(value)), [reply(value), reply(value)], wrong)
    assert not mistakes, "\n".join(map(repr, mistakes))

import pytest
from grpoctl.envs.swe.grading import efficiency
from grpoctl.envs.swe.replies import code_blocks
from grpoctl.envs.swe.stubs import functions, make_stub

FENCE_IN_A_STRING = "write_file('a.md', '''\n```python\nx\n```\n''')"


@pytest.mark.parametrize(
    ("reply", "blocks"),
    [
        ("x = 1\n", ["x = 1"]),
        (" \n", []),
        ("Let's see:\n```python\nx = 1\n```\nThen FINAL().", ["x = 1"]),
        ("```\nx = 1\n```\nand\n```repl\ny = 2\n```", ["x = 1", "y = 2"]),
        ("```bash\nls\n```", []),
        ("```python\r\nx = 1\r\n```\r\n", ["x = 1"]),
        ("1. Run:\n   ```python\n   if x:\n       y\n   ```", ["if x:\n    y"]),
        ("```python\nx = (1,", ["x = (1,"]),
        (FENCE_IN_A_STRING, [FENCE_IN_A_STRING]),
        (f"```python\n{FENCE_IN_A_STRING}\n```", [FENCE_IN_A_STRING]),
    ],
)
def test_code_may_be_fenced_or_bare(reply, blocks):
    assert code_blocks(reply) == blocks


@pytest.mark.parametrize(
    ("source", "name", "stub"),
    [
        ("def f(é): return é\n", "f", "def f(é): MARK\n"),
        ('def f():\r\n\t"""Doc."""\r\n\treturn 1\r\nx = 2\r\n', "f", 'def f():\r\n\t"""Doc."""\r\n\tMARK\r\nx = 2\r\n'),
        (
            "def f():\n    # a hint\n\n    return 1  # one\n    # more\n\n# kept\n",
            "f",
            "def f():\n    MARK\n\n# kept\n",
        ),
        ("def f():\n    @wraps\n    def g():\n        return 1\n    return g\n", "f", "def f():\n    MARK\n"),
        ("class A:\n  async def f(self):\n    return 1\n", "A.f", "class A:\n  async def f(self):\n    MARK\n"),
        ("if x:\n  def f(): return 1\ndef g(): return 2", None, "if x:\n  def f(): MARK\ndef g(): MARK"),
        ("def f(): return 1\ndef g(): raise NotImplementedError", "f", "def f(): MARK  # TODO\ndef g(): MARK"),
    ],
)
def test_a_stub_loses_its_body_and_nothing_else(source, name, stub):
    assert make_stub(source.encode(), name).text == stub.replace("MARK", "raise NotImplementedError")


def test_a_function_without_a_body_is_no_task():
    assert functions(b'def f(): ...\ndef g(): pass\ndef h():\n  "Doc."\ndef i(): raise NotImplementedError()') == []


@pytest.mark.parametrize(
    ("max_turns", "expected"), [(6, [1, 1, 1, 0.75, 0.5, 0.5]), (4, [1, 1, 0.75, 0.5]), (3, [1, 0.75, 0.5]), (1, [1])]
)
def test_efficiency_falls_at_half_and_three_quarters_of_the_turns(max_turns, expected):
    assert [efficiency(turn, max_turns) for turn in range(1, max_turns + 1)] == expected

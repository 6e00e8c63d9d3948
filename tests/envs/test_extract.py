import pytest
from grpoctl.envs.extract import NAMES, WORDINGS, Extract

from grpoctl import Message, Task


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ('{"name": "Ana", "age": 34}', 1.0),
        (' {\n"age": 34, "name": "Ana"}\n', 1.0),
        ('```json\n{"name": "Ana", "age": 34}\n```', 0.6),
        ('{"name": "Ana", "age": 34, "job": "none"}', 0.6),
        ('{"name": "Bo", "name": "Ana", "age": 34}', 0.6),
        ('{"name": "Ana", "age": "34"}', 0.4),
        ('{"name": "Bo", "age": 3}', 0.2),
        ('[["name", "Ana"], ["age", 34]]', 0.0),
        ("Ana is 34.", 0.0),
        ("[" * 100_000, 0.0),
    ],
    ids=range(10),
)
def test_partial_credit_and_exact_success(reply, reward):
    env = Extract()
    env.reset(Task("t", {"sentence": "Ana is 34.", "name": "Ana", "age": 34}))
    step = env.step(Message("assistant", reply))
    assert (step.reward, step.success, step.done) == (reward, reward == 1, True)


def test_held_out_tasks_have_names_and_wordings_of_their_own():
    for pools in ([names.split() for names in NAMES.values()], WORDINGS.values()):
        assert len({item for pool in pools for item in pool}) == sum(map(len, pools))
    assert {task.data["name"] for task in Extract().tasks("test")} <= set(NAMES["test"].split())

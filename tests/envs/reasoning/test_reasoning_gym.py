import json
import re
from collections import Counter
from pathlib import Path

import pytest
from grpoctl.envs.reasoning import ReasoningGym, library, review
from sandbox_fixtures import require

from grpoctl import Context, Message, UsageError
from grpoctl.core.task import SPLITS
from grpoctl.inputs.code.plugins import instantiate
from grpoctl.sandbox.choose import remove_leftovers


@pytest.fixture(scope="module")
def gym(tmp_path_factory):
    """One context for all, since each has its own processes, which take seconds to import the library."""
    require("bwrap")
    context = Context("gym", tmp_path_factory.mktemp("cache"))
    yield lambda task, size=40, **arguments: instantiate(
        ReasoningGym, {"task": task, "size": size, **arguments}, context
    )
    remove_leftovers(context)


def everything(env):
    return [task for split in SPLITS for task in env.tasks(split)]


def answer(env, task, text):
    env.reset(task)
    return env.step(Message("assistant", text))


def test_the_installed_release_is_the_one_that_was_read():
    assert review.installed() == review.REVIEWED


def test_a_reply_is_right_only_by_its_last_answer_outside_its_thinking(gym):
    env = gym("chain_sum", min_terms=2, max_terms=2)
    task = env.tasks("train")[0]
    left, sign, right = re.search(r"(\d+) ([-+]) (\d+) =", task.data["question"]).groups()
    total = int(left) + int(sign + right)
    rights = [f"{total}", f" {total}.0\n", f"<answer>x</answer> No: <answer>{total}</answer>"]
    wrongs = ["", f"{total}1", f"<think><answer>{total}</answer></think>", f"<answer>{total}</answer><answer></answer>"]
    assert [answer(env, task, text).reward for text in rights + wrongs] == [1] * 3 + [0] * 4
    partly = answer(gym("chain_sum", partial_credit=True), task, f"{total}!")
    assert (partly.reward, partly.success) == (len(str(total)) / (len(str(total)) + 1), False)


def test_the_instruction_follows_the_question(gym):
    task = gym("gcd").tasks("train")[0]
    assert gym("gcd").prompt(task)[0].content.endswith("<answer>ANSWER</answer>.")
    assert gym("gcd", instruction="").prompt(task)[0].content == task.data["question"].rstrip()


def test_nearby_seeds_give_other_tasks(gym):
    one, other = ({task.id for task in everything(gym("chain_sum", seed=seed))} for seed in (0, 1))
    assert len(one) == len(other) == 40 and not one & other


def test_a_repeated_question_is_one_task_and_keeps_its_split_under_any_seed_and_size(gym):
    few = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}
    places = {}
    for seed, size in ((0, 300), (1, 200)):
        env = gym("chain_sum", size, seed=seed, **few)
        found = [(task.data["question"], split) for split in SPLITS for task in env.tasks(split)]
        assert len(dict(found)) == len(found) < size
        assert all(places.setdefault(question, split) == split for question, split in found)


def test_levels_are_difficulties_and_an_argument_stands_above_them(gym):
    tasks = everything(gym("chain_sum", levels="0,2", min_digits=3, max_digits=3))
    numbers = {
        level: [re.findall(r"\d+", t.data["question"]) for t in tasks if t.difficulty == level] for level in (0, 2)
    }
    assert Counter(task.difficulty for task in tasks) == {0: 20, 2: 20}
    assert max(map(len, numbers[0])) < min(map(len, numbers[2]))
    assert {len(number) for row in numbers[0] + numbers[2] for number in row} == {3}


def test_a_list_shares_the_size_and_gives_each_generator_its_own_arguments(gym):
    tasks = everything(gym(["leg_counting", "gcd"], min_animals=2, max_animals=2))
    assert Counter(task.scenario for task in tasks) == {"gcd": 20, "leg_counting": 20}
    assert {len(task.data["metadata"]["animals"]) for task in tasks if task.scenario == "leg_counting"} == {2}


def test_a_category_leaves_out_what_is_refused_and_says_so(gym):
    with pytest.warns(UserWarning, match="Left out: reasoning-gym's coin_flip is refused"):
        assert {task.scenario for task in everything(gym("probability,gcd"))} == {"gcd"}


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"task": ""}, "task=chain_sum"),
        ({"task": "gcd,chainsum"}, "'chainsum'. Did you mean 'chain_sum'"),
        ({"task": "puzzle24"}, "puzzle24 is refused: its grader takes any four"),
        ({"task": "gcd", "max_valu": 3}, "'max_valu'. Did you mean 'max_value'"),
        ({"task": "gcd", "max_value": -1}, "gcd gives no tasks: AssertionError: max_value"),
        ({"task": "gcd", "levels": [0, 9]}, "gcd has the levels 0 to 3, so not 9"),
        ({"task": "gcd", "levels": -1}, "from 0 up"),
        ({"task": "gcd", "size": 0}, "size from 1 up"),
        ({"task": "gcd", "size": 1}, "Raise --env-arg size"),
    ],
)
def test_bad_arguments_are_refused_by_name(gym, arguments, said):
    with pytest.raises(UsageError, match=re.escape(said)):
        everything(gym(**arguments))


@pytest.mark.parametrize(
    ("name", "cheat"),
    [
        ("simple_integration", lambda facts: f"integrate({facts['integrand']}, {facts['variable']})"),
        ("countdown", lambda facts: f"len('{'a' * facts['target']}') # {facts['numbers']}"),
        ("string_insertion", lambda facts: "oracle_answer"),
        ("complex_arithmetic", lambda facts: "nan"),
        ("number_sorting", lambda facts: f"[{', '.join(['NaN'] * len(facts['sorted_numbers']))}]"),
    ],
)
def test_what_the_librarys_own_grader_would_pay_for_earns_nothing(gym, name, cheat):
    env = gym(name, partial_credit=True)
    task = env.tasks("train")[0]
    text, grader = cheat(task.data["metadata"]), library.library(env.context, confined=True)
    assert grader.call("grade", task.data["generator"], text, task.data)["score"] > 0
    assert answer(env, task, text).reward == 0


def test_an_answer_in_another_form_is_graded_and_one_that_never_ends_scores_0(gym):
    env = gym("polynomial_multiplication")
    task = env.tasks("train")[0]
    assert answer(env, task, "9**9**9**9").info["fault"].startswith("The grader ran out")
    assert answer(env, task, f"0 + {task.data['answer']}").success


def test_a_solution_that_stands_only_in_the_metadata_is_the_experts(gym):
    task = gym("graph_color").tasks("train")[0]
    assert json.loads(task.data["answer"]) == task.data["metadata"]["possible_answer"]


def test_an_answer_on_which_the_grader_raises_is_wrong_and_no_error(gym):
    env = gym("prime_factorization")
    step = answer(env, env.tasks("train")[0], "Two threes.")
    assert step.reward == 0 and "ValueError" in step.info["fault"]


@pytest.mark.parametrize(
    ("name", "reviewed", "confined"), [("gcd", 1, False), ("gcd", 0, True), ("countdown", 1, True)]
)
def test_only_a_grader_that_was_read_and_evaluates_nothing_runs_unconfined(gym, monkeypatch, name, reviewed, confined):
    env, used = gym(name), []
    task, call = env.tasks("train")[0], library.Library.call
    monkeypatch.setattr(review, "REVIEWED", review.REVIEWED if reviewed else "another release")
    monkeypatch.setattr(library.Library, "call", lambda self, *rest: used.append(self) or call(self, *rest))
    answer(env, task, "123456")
    assert [Path(process._sandbox.workdir).is_relative_to("/work") for process in used] == [confined]


def test_without_the_library_the_install_line_is_given(gym, monkeypatch):
    monkeypatch.setattr(review, "find_spec", lambda _: None)
    review.installed.cache_clear()
    with pytest.raises(UsageError, match=re.escape("pip install '.[reasoning-gym]'")):
        gym("gcd").tasks("train")


def test_a_curriculum_draws_from_the_levels(cli, tiny_model, write):
    options = ["--model", tiny_model, "--env", "reasoning-gym", "--max-new-tokens", 4]
    options += [part for text in ("task=gcd", "levels=0,1", "size=60") for part in ("--env-arg", text)]
    write("noise.py", "def score(completion):\n    return sum(map(ord, completion)) % 7\n")
    sizes = ["--steps", 2, "--groups-per-step", 1, "--num-generations", 2, "--set", "train.guard=false"]
    cli("train", *options, *sizes, "--reward", "noise.py:score", "--curriculum", "unlock")
    metrics = cli.json("show", "run1", "--episodes", 0)["metrics"]
    assert [share for _, share in metrics["level/1/share"]] == [0, 0.5]

import pytest

from grpoctl.registry.home import open_home
from grpoctl.session.settings.configuration import Asked, configure


def settings_of(cli, *arguments):
    return cli.json("show", cli.json(*arguments)["run"])["settings"]


def resolved(kind="train", **asked):
    with open_home(create=True) as home:
        return configure(home, kind, Asked(**asked))[0]


def test_flags_beat_the_config_which_beats_the_recipe_which_beats_the_environment(write):
    write("grpoctl.toml", "[train]\nsteps = 5\ngroups_per_step = 2\n")
    settings = resolved(settings={"train.steps": 7}, recipe="demo")
    assert (settings.train.steps, settings.train.groups_per_step, settings.train.learning_rate) == (7, 2, 3e-4)
    assert settings.rollout.max_new_tokens == 32
    assert resolved(config="").train.groups_per_step == 4


def test_a_bare_train_has_the_contracts_defaults(home):
    settings = resolved(settings={"model.device": "cpu"})
    assert (settings.train.groups_per_step, settings.rollout.num_generations, settings.train.steps) == (4, 8, 100)
    assert (settings.lora.r, settings.lora.alpha, settings.grpo.loss_type, settings.grpo.beta) == (16, 32, "dapo", 0)
    assert (settings.env.name, settings.model.name) == ("extract", "HuggingFaceTB/SmolLM2-135M-Instruct")


def test_an_unnamed_environment_is_the_latest_runs_and_it_says_so(cli, letters):
    cli("collect", *letters[2:6], "--policy", "noop")
    result = cli("collect", "--policy", "noop")
    assert "using prompts, as run1 did" in result.stderr
    assert cli.json("show", "run2")["settings"]["reward"]["functions"][0].endswith("/letters.py:score")


def test_a_ref_brings_its_settings_but_not_into_another_environment(cli, letters):
    cli("train", *letters, "--steps", 1, "--num-generations", 2, "--groups-per-step", 1)
    same = settings_of(cli, "eval", "run1")
    assert (same["rollout"]["max_new_tokens"], same["model"]["adapter"]) == (6, "run1@1")
    other = settings_of(cli, "eval", "run1", "--env", "extract", "--seeds", "0")
    assert (other["reward"]["functions"], other["data"]["path"], other["rollout"]["max_new_tokens"]) == ([], None, 32)


def test_data_means_prompts_even_under_a_recipe_for_another_environment(letters):
    assert resolved(settings={"data.path": "letters.jsonl"}, recipe="demo").env.name == "prompts"


def test_a_folder_adapter_names_the_model_and_turns_beta_on(cli, letters, tiny_model, tmp_path):
    import shutil

    shutil.copytree(cli.json("train", *letters, "--steps", 1, "--num-generations", 2)["adapter"], tmp_path / "mine")
    settings = resolved(settings={"model.adapter": "mine"})
    assert (settings.model.name, settings.grpo.beta) == (tiny_model, 0.04)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--set", "train.stpes=3"], "Did you mean 'train.steps'"),
        (["--set", "learning_rate=1"], "Did you mean 'train.learning_rate'"),
        (["--set", "train.steps"], "is not SECTION.KEY=VALUE"),
        (["--set", "grpo.loss_type=ppo"], "'dapo'"),
        (["--steps", 0], "train.steps cannot be 0"),
        (["--learning-rate", "nan"], "finite"),
        (["--num-generations", 1], "compares the episodes of a task"),
        (["--temperature", 0], "teach nothing"),
        (["--split", "test"], "held out"),
        (["--policy", "expert"], "no weights to train"),
        (["--env", "extrct"], "Did you mean 'extract'"),
        (["--env-arg", "size=3"], "Unknown --env-arg 'size'"),
        (["--recipe", "dmeo"], "Did you mean 'demo'"),
        (["--config", "nope.toml"], "Cannot read nope.toml"),
        (["--adapter", "run9"], "Unknown run or folder"),
        (["--data", "nope.jsonl", "--reward", "length"], "nope.jsonl"),
        (["--data", "letters.jsonl"], "Add --reward"),
        (["--data", "letters.jsonl", "--env", "extract"], "does not read --data"),
        (["--name", "../up"], "cannot name a run"),
        (["--chat-template", "nope.jinja"], "no chat template at"),
        (["--set", "rollout.max_context=99999"], "takes 8192 tokens"),
    ],
)
def test_a_mistake_gets_its_cause_before_weights_load_and_leaves_no_run(cli, letters, monkeypatch, arguments, expected):
    monkeypatch.setattr("grpoctl.models.policy.load_weights", None)
    message = cli("train", *letters[:2], *arguments, status=2).stderr
    assert expected in message and "Traceback" not in message
    assert cli.json("runs") == []


def test_a_clip_that_cannot_act_is_pointed_out(cli, letters):
    arguments = ["train", *letters, "--steps", 1, "--holdout", 0, "--set", "grpo.epsilon_high=0.28"]
    assert "will have no effect" in cli(*arguments).stderr
    assert "will have no effect" not in cli(*arguments, "--set", "grpo.num_iterations=2").stderr


def test_splits_that_overlap_are_refused(cli, write, tiny_model):
    source = """
        from grpoctl import Env, Task
        class Same(Env):
            def tasks(self, split): return [Task("a")]
            def reset(self, task): ...
            def step(self, reply): ...
    """
    message = cli("train", "--model", tiny_model, "--env", write("same.py", source) + ":Same", status=2).stderr
    assert "Every train task is also in val or test" in message

import pytest

import grpoctl
from grpoctl.core.errors import UsageError
from grpoctl.core.mixture import sources_of
from grpoctl.registry.home import open_home
from grpoctl.session.settings.configuration import Asked, configure

ENVS = """
    from grpoctl import Env, Message, Step

    class Quick(Env):
        defaults = {"rollout.max_new_tokens": 3, "train.learning_rate": 0.5, "train.steps": 7}

        def __init__(self, size=1):
            pass

        def reset(self, task):
            return [Message("user", "Hi")]

        def step(self, reply):
            return Step(done=True)

    class Slow(Quick):
        defaults = {"rollout.max_new_tokens": 9, "train.learning_rate": 0.1, "train.steps": 7}
"""


@pytest.fixture
def resolved(write):
    write("envs.py", ENVS)
    for name in ("a.jsonl", "b.jsonl", "odd@2"):
        write(name, '{"prompt": "Hi", "answer": "1"}\n')

    def resolved(config=None, **settings):
        layer = {key.replace("__", "."): value for key, value in settings.items()}
        with open_home(create=True) as home:
            return configure(home, "train", Asked(layer, config=config and write("mix.toml", config)))[0]

    return resolved


@pytest.mark.parametrize(
    ("env", "data", "sources"),
    [
        (["extract@2", "bdo"], "a.jsonl@0.5", [("extract", "extract", 2), ("bdo", "bdo", 1), ("a", "prompts", 0.5)]),
        ("extract", "a.jsonl@0", [("extract", "extract", 1), ("a", "prompts", 0)]),
        ("linalg", ["a.jsonl@3", "b.jsonl"], [("a", "linalg", 3), ("b", "linalg", 1)]),
        ("linalg@1", "a.jsonl@2", [("linalg", "linalg", 1), ("a", "prompts", 2)]),
        (None, ["owner/set@train@1e-1", "owner/other@test"], [("set", "prompts", 0.1), ("other", "prompts", 1)]),
    ],
)
def test_repeated_options_become_named_sources(resolved, env, data, sources):
    settings = resolved(data__path=data, **({"env__name": env} if env else {}))
    assert [(name, source.env.name, source.weight) for name, source in settings.mix.items()] == sources


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ({"env__name": "linalg@2", "data__path": "a.jsonl"}, {"env__name": "linalg", "data__path": "a.jsonl"}),
        ({"data__path": "owner/set@train@3"}, {"data__path": "owner/set@train"}),
        ({"data__path": "odd@2"}, {"data__path": "./odd@2"}),
        ({"mix": [{"name": "x", "env": "envs.py:Quick", "weight": 3}]}, {"env__name": "envs.py:Quick"}),
    ],
)
def test_one_source_is_the_plain_run(resolved, given, plain):
    shared = {"rollout__task_ids": "x,y", "reward__functions": ["exact"], "eval__val_tasks": 3}
    assert resolved(**given, **shared) == resolved(**plain, **shared)


def test_an_entry_stands_above_what_is_shared_and_that_above_its_environments_defaults(resolved):
    config = """
        [[mix]]
        env = "envs.py:Quick"
        [[mix]]
        env = "envs.py:Slow"
        rollout.max_turns = 2
        [[mix]]
        name = "file"
        data = "a.jsonl"
        reward = "exact"
    """
    settings = resolved(config, rollout__max_turns=5, env__args__size=4, mix__file__weight=0)
    sources = sources_of(settings).values()
    assert [(own.rollout.max_new_tokens, own.rollout.max_turns) for own in sources][:2] == [(3, 5), (9, 2)]
    assert [own.env.args for own in sources] == [{"size": 4}, {"size": 4}, {}]
    assert [own.data.use_splits for own in sources] == [True, True, False]
    assert (settings.train.steps, settings.train.learning_rate) == (7, 1e-4)
    assert not resolved(config, env__name="extract").mix


def test_a_shared_reward_goes_to_the_sources_that_have_none_or_else_to_all(resolved):
    reward = {"reward__functions": ["length"], "reward__args__length__max_length": 3}
    some, every = (
        resolved(env__name="extract", data__path="a.jsonl@1", **reward),
        resolved(env__name=["extract", "bdo"], **reward),
    )
    assert [(s.reward.functions, bool(s.reward.args)) for s in some.mix.values()] == [([], False), (["length"], True)]
    assert [source.reward.functions for source in every.mix.values()] == [["length"], ["length"]]


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"env__name": ["extract@-1", "bdo"]}, "mix.extract.weight cannot be -1"),
        ({"env__name": ["extract@0", "bdo@0"]}, "Every source has the weight 0: extract, bdo"),
        ({"env__name": "extract@0"}, "Every source has the weight 0: extract"),
        ({"data__path": ["a.jsonl", "other/a.csv"]}, "Two sources are named a"),
        ({"env__name": ["extract", "extrakt"]}, "Source extrakt: Unknown environment"),
        ({"env__name": ["extract", "bdo"], "mix__bod__weight": 2}, "Unknown source 'bod'. Did you mean 'bdo'"),
        ({"env__name": "extract", "mix__bdo__weight": 2}, "this run has only extract"),
        ({"env__name": ["extract", "bdo"], "env__args__sise": 2}, "No source has a use for env.args.sise"),
        ({"env__name": ["extract", "bdo"], "rollout__task_ids": "7"}, "takes SOURCE/ID"),
        ({"data__path": ["a.jsonl", "b.jsonl"], "data__eval_path": "a.jsonl"}, "val split of one source"),
        ({"mix": [{"env": "bdo", "rollout.temperature": 2}]}, "Source bdo: rollout.temperature is the same for all"),
        ({"mix": [{"env": "bdo", "train.steps": 2}]}, "Source bdo: train.steps is for the whole run"),
        ({"mix": [{"env": "bdo", "wieght": 2}]}, "Source bdo: Unknown setting 'wieght'"),
        ({"mix": [{"env": "bdo", "name": "a/b"}]}, "cannot name a source"),
        ({"mix": [{"env": "bdo", "name": "a.b"}]}, "cannot name a source"),
        ({"mix": [{"weight": 2}]}, "Source 1 of the mixture has no tasks"),
        ({"mix": [{"env": "bdo"}], "data__path": "a.jsonl"}, "both name sources"),
        ({"mix": "bdo"}, "lists sources"),
        ({"mix": {"env": "bdo"}}, r"\[\[mix]] above each source"),
        ({"mix": [{"env": "bdo@2"}]}, "weight = 2"),
        ({"env__name": "bdo", "data__path": "a.jsonl"}, "To mix the two"),
    ],
)
def test_a_bad_mixture_is_refused_by_name(resolved, given, said):
    with pytest.raises(UsageError, match=said):
        resolved(**given)


def test_a_sources_secret_is_not_stored(write, home):
    write("envs.py", ENVS.replace("size=1", "api_key=None"))
    secret = "sk-0123456789abcdefghij"
    entries = [{"env": "envs.py:Quick", "env_arg": {"api_key": secret}}, {"env": "envs.py:Slow"}]
    grpoctl.collect(mix=entries, policy="noop", seeds="0:1", num_generations=1)
    assert [path for path in home.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()] == []
    assert grpoctl.resume("run1", env_arg={"api_key": secret})["episodes"] == 2

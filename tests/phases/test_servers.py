import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import fake_vllm
import psutil
import pytest

from grpoctl.core.settings import ModelSettings, SamplerSettings
from grpoctl.registry.episodes import EpisodeStore
from grpoctl.registry.home import open_home
from grpoctl.registry.runs import get_run
from grpoctl.rollout.samplers.vllm_process import arguments
from grpoctl.session.settings import defaults, sampling

QUICK = ["--num-generations", 3, "--groups-per-step", 2, "--steps", 3, "--learning-rate", 0.003, "--temperature", 0.8]


@pytest.fixture
def serve(tiny_model):
    servers = []

    def serve(folder=tiny_model, **faults):
        servers.append(fake_vllm.FakeServer(folder, **faults))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return servers[-1]

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


def gaps(cli):
    return [value for _, value in cli.json("show", "run1")["metrics"]["sampler_gap"]]


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_each_version_is_loaded_under_a_new_name_and_is_the_learners_policy(cli, two_turns, serve, kind):
    servers = [serve(kind=kind), serve(kind=kind)]
    options = [word for server in servers for word in ("--server", server.url)]
    result = cli.json("train", *two_turns, *QUICK, "--sampler", kind, *options)
    assert len(gaps(cli)) == 3 and max(gaps(cli)) < 1e-4
    assert result["test"] == {key: value for key, value in cli.json("eval", "run1").items() if key in result["test"]}
    for server in servers:
        assert len(set(server.loaded)) == len(server.loaded) == 2 * (4 + 2) and list(server.models) == ["base"]
        assert {"top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty"} <= server.requests[-1].keys()
        prompts = [request["prompt"] for request in server.requests if request["stop_token_ids"]]
        later = [prompt for prompt in prompts if prompt.count(1) > 2]
        assert later and len(later) * 2 == len(prompts)  # Both turns of an episode go to one server.


def test_all_weights_are_reloaded_by_the_server(cli, letters, serve):
    cli("train", *letters, *QUICK, "--set", "lora.enabled=false", "--holdout", 0, "--server", serve().url)
    assert max(gaps(cli)) < 1e-4


@pytest.mark.parametrize(
    ("fault", "said", "steps"),
    [
        ({"stale_after": 0}, "does not run our policy", 0),
        ({"raw": True}, "--logprobs-mode", 0),
        ({"stale_after": 2}, "still serves the old ones", 1),
    ],
)
def test_a_server_that_runs_another_policy_stops_training(cli, letters, serve, fault, said, steps):
    output = cli("train", *letters, *QUICK, "--learning-rate", 3e-4, "--server", serve(**fault).url, status=1).output
    assert "Sync error" in output and said in output
    assert cli.json("sql", "SELECT coalesce(max(step), 0) AS last FROM episodes") == [{"last": steps}]


def test_a_stale_server_is_caught_at_once_though_rounding_hides_the_step(cli, letters, serve):
    server, stream = serve(stale_after=2), random.Random(0)
    server.noise = lambda: stream.gauss(0, 0.04)
    output = cli("train", *letters, *QUICK, "--learning-rate", 1e-5, "--server", server.url, status=1).output
    assert "still serves the old ones" in output
    assert cli.json("sql", "SELECT max(step) AS last FROM episodes") == [{"last": 1}]


def test_a_server_that_keeps_all_its_old_weights_is_caught_at_once(cli, letters, serve):
    options = ["--set", "lora.enabled=false", "--learning-rate", 1e-4, "--server", serve(stale_after=1).url]
    assert "still serves the old ones" in cli("train", *letters, *QUICK, *options, status=1).output
    assert cli.json("sql", "SELECT max(step) AS last FROM episodes") == [{"last": 1}]


def test_one_token_that_rounding_threw_far_is_no_sync_error(cli, letters, serve):
    server, errors = serve(), iter([3])
    server.noise = lambda: next(errors, 0)
    cli("eval", *letters, "--seeds", "0", "--server", server.url)
    assert next(errors, None) is None


def test_a_server_that_ignores_a_slight_adapter_cannot_evaluate_it(cli, letters, serve):
    cli("train", *letters, *QUICK, "--steps", 1, "--learning-rate", 1e-5)
    assert "Sync error" in cli("eval", "run1", "--server", serve(stale_after=0).url, status=1).output


def test_a_server_with_another_model_is_refused(cli, letters, serve, tiny_models):
    assert "Sync error" in cli("eval", *letters, "--server", serve(tiny_models("qwen3")).url, status=1).output


@pytest.mark.parametrize(("kind", "other"), [("vllm", "sglang"), ("sglang", "vllm")])
def test_a_server_of_the_other_kind_is_refused(cli, letters, serve, kind, other):
    output = cli("eval", *letters, "--sampler", kind, "--server", serve(kind=other).url, status=1).output
    assert "answered 404" in output


def test_a_server_that_dies_stops_the_run_resumably_unless_there_is_another(cli, letters, serve):
    options, query = ["train", *letters, *QUICK, "--holdout", 0], "SELECT step, task_id, sample, messages FROM episodes"
    dying = serve(dies_after=22)  # 10 probes and 6 episodes in step 1, and 2 probes in step 2.
    assert "grpoctl resume run1" in cli(*options, "--server", dying.url, status=1).output
    assert 6 < len(cli.json("sql", f"{query} WHERE reward IS NOT NULL OR step = 2")) < 12
    assert (
        "cannot change train.learning_rate" in cli("resume", "run1", "--set", "train.learning_rate=1", status=2).output
    )
    assert "Going on without" in cli("resume", "run1", "--server", dying.url, "--server", serve().url).output
    assert "Going on without" in cli(*options, "--server", serve().url, "--server", serve(dies_after=11).url).output
    first, second = (cli.json("sql", f"{query} WHERE run = '{run}' ORDER BY 1, 2, 3") for run in ("run1", "run2"))
    assert first == second and len(first) == 18


def test_our_own_server_is_on_loopback_and_ends_even_after_kill_9(home, letters, write):
    program = Path(write("vllm", f'#!/bin/sh\necho $$ > pid\nexec {sys.executable} {fake_vllm.__file__} "$@"\n'))
    program.chmod(0o755)
    options = [*letters, "--steps", 999, "--sampler", "vllm", "--set", f"sampler.command={program.absolute()}"]
    with subprocess.Popen(
        [sys.executable, "-m", "grpoctl", "train", *map(str, options)], stderr=subprocess.PIPE
    ) as run:
        assert any(line.startswith(b"step") for line in run.stderr)
        server = psutil.Process(int(Path("pid").read_text()))
        assert server.environ()["VLLM_NO_USAGE_STATS"] == "1" and "--host 127.0.0.1" in " ".join(server.cmdline())
        os.kill(run.pid, signal.SIGKILL)
    deadline = time.monotonic() + 30
    with suppress(psutil.NoSuchProcess):
        while server.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_a_context_that_the_server_has_no_room_for_is_sampled_whole(cli, two_turns, serve):
    server = serve(context=80)
    options = [*two_turns, *QUICK, "--steps", 2, "--holdout", 0, "--server", server.url]
    assert cli("train", *options, "--system", "Be very brief.").output.count("room for contexts of 80") == 1
    with open_home() as home:
        episodes = list(EpisodeStore(home, "run1").read())
    assert all(len(episode.turns) == 2 and len(next(episode.contexts())[0]) > 80 for episode in episodes)
    assert sum(bool(request["stop_token_ids"]) for request in server.requests) == len(episodes) == 12
    assert max(gaps(cli)) < 1e-4


@pytest.fixture
def own_vllm(monkeypatch, home):
    """`auto` chooses as on a GPU, and `program` stands in for `vllm`."""
    settle = sampling.settled_sampler
    monkeypatch.setattr(defaults, "settled_sampler", lambda settings, _: settle(settings, "cuda"))

    def own_vllm(program):
        Path("vllm").write_text(f"#!/bin/sh\necho $* >> calls\n{program}\n")
        Path("vllm").chmod(0o755)
        return ["--set", f"sampler.command={Path('vllm').absolute()}"]

    return own_vllm


def stored_kind(run):
    with open_home() as home:
        return get_run(home, run).settings["sampler"]["kind"]


def test_where_auto_cannot_start_a_server_the_run_is_local_to_its_end(cli, letters, own_vllm):
    options = ["train", *letters, *QUICK, "--holdout", 0, *own_vllm("echo ValueError: no memory; exit 1")]
    output = cli(*options, "--steps", 1).output
    assert "ValueError: no memory" in output and "Sampling in this process instead" in output
    cli("resume", "run1", "--steps", 3)
    cli(*options, "--sampler", "local")
    query = "SELECT step, task_id, sample, messages FROM episodes WHERE run = '{}' ORDER BY 1, 2, 3"
    assert cli.json("sql", query.format("run1")) == cli.json("sql", query.format("run2"))
    [call] = Path("calls").read_text().splitlines()
    assert stored_kind("run1") == "local" and "--max-model-len auto" in call


def test_a_run_that_auto_began_on_a_server_does_not_leave_it_unasked(cli, letters, own_vllm):
    options = own_vllm(f'exec {sys.executable} {fake_vllm.__file__} "$@"')
    cli("train", *letters, *QUICK, "--steps", 1, "--holdout", 0, "--set", "rollout.max_context=40", *options)
    assert stored_kind("run1") == "vllm" and "--max-model-len 72" in Path("calls").read_text()  # The probe's.
    own_vllm("exit 1")
    assert "--set sampler.kind=local" in cli("resume", "run1", "--steps", 2, status=1).output
    cli("resume", "run1", "--set", "sampler.kind=local")


def test_mistakes_get_their_cure(cli, letters):
    assert "needs a running server" in cli("train", *letters, "--sampler", "sglang", status=2).output
    vllm = ["train", *letters, "--sampler", "vllm", "--set"]
    assert "[vllm]" in cli(*vllm, "sampler.command=absent", status=2).output
    assert "vLLM did not start" in cli(*vllm, 'sampler.command="false"', status=1).output
    assert "needs a GPU" in cli("train", *letters, "--loader", "unsloth", status=2).output


def test_on_a_gpu_the_server_sleeps_only_if_it_shares():
    model = ModelSettings(name="m", device="cuda", dtype="bf16")
    shared = " ".join(arguments(SamplerSettings(), model, 4096, 48, 0.5))
    own = " ".join(arguments(SamplerSettings(devices=[2, 3], tensor_parallel_size=2), model, 4096, 0, 0.5))
    assert all(part in shared for part in ("--enable-sleep-mode", "utilization 0.4", "--max-lora-rank 64"))
    assert "sleep" not in own and "lora" not in own and "utilization 0.9" in own and "parallel-size 2" in own


def test_a_given_share_and_further_arguments_reach_the_server():
    settings = SamplerSettings(gpu_memory_utilization=0.25, arguments=["--max-num-seqs", "9"])
    words = " ".join(arguments(settings, ModelSettings(name="m", device="cuda", dtype="bf16"), 4096, 0, 0.9))
    assert "utilization 0.25" in words and words.endswith("--max-num-seqs 9")


def test_max_gap_is_what_a_server_is_held_to(cli, letters, serve):
    options = ["eval", *letters, "--seeds", "0", "--server", serve(raw=True).url]
    cli(*options, status=1)
    cli(*options, "--set", "sampler.max_gap=9")


@pytest.mark.parametrize(("kind", "overshoot"), [("vllm", 0), ("sglang", 2)])
def test_a_server_stops_at_a_stop_string_and_takes_min_p(cli, letters, serve, kind, overshoot):
    server = serve(kind=kind)
    server.overshoot = overshoot
    stops = [word for letter in "abcdefghijklmnopqrstuvwxyz" for word in ("--stop", letter)]
    options = [*letters, *stops, "--set", "rollout.min_p=0.01"]
    cli("collect", *options, "--max-new-tokens", 99, "--seeds", "0", "--sampler", kind, "--server", server.url)
    assert (server.requests[-1]["min_p"], server.requests[-1]["stop"]) == (0.01, stops[1::2])
    assert "min-p" in cli("train", *options, "--from-run", "run1", status=2).output
    with open_home() as home:
        episodes = list(EpisodeStore(home, "run1").read())
    assert {(episode.outcome, episode.reward) for episode in episodes} == {("finished", 0)}
    assert not re.search("[a-z]", "".join(server.words.decode(e.turns[0].reply_ids[:-1]) for e in episodes))

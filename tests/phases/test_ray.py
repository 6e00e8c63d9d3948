"""Against a real Ray cluster of two local nodes."""

import os
import socket
import threading
import time

import pytest
from sandbox_fixtures import require

import grpoctl

QUERY = "SELECT task_id, sample, reward, outcome, messages FROM episodes WHERE run = '{}' ORDER BY 1, 2"
WATCHED = """
    import os, time
    from pathlib import Path
    from grpoctl.envs.swe import Swe

    class Watched(Swe):
        \"""`swe`, which notes its node, and on the doomed one waits in mid-episode to be killed.\"""

        def step(self, reply):
            step = super().step(reply)
            with open(Path(__file__).with_name("nodes"), "a") as log:
                print(os.environ.get("NODE"), file=log)
            while os.environ["NODE"] == "doomed" or "doomed" not in Path(__file__).with_name("nodes").read_text():
                time.sleep(0.1)
            return step
"""
COUNTED = """
    import os, time
    from pathlib import Path
    from grpoctl import Env, Message, Step, read_rows

    class Counted(Env):
        \"""Tells which reading of its data it was given, as `r2e` keeps them. One task ends its worker, once.\"""

        def reset(self, task):
            self.rows, self.task = read_rows(str(Path(__file__).with_name("rows.txt"))), task
            return [Message("user", "Hello")]

        def step(self, reply):
            if self.task.seed == 5 and not (died := Path(__file__).with_name("died")).exists():
                died.touch()
                os._exit(1)
            return Step([Message("user", f"{os.getpid()} {id(self.rows[0])}")], reward=1, done=True)
"""


@pytest.fixture
def cluster(monkeypatch):
    # Ray asks outside hosts for its own address, and its API server asks clouds' metadata even with statistics off.
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    pytest.importorskip("ray")
    from ray.cluster_utils import Cluster

    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_timeout_ms": 10_000}
    options = {"num_cpus": 1, "num_gpus": 0, "node_ip_address": "127.0.0.1", "include_dashboard": False}
    cluster = Cluster()
    monkeypatch.setenv("NODE", "head")
    cluster.add_node(**options, no_monitor=True, _system_config=quick)
    monkeypatch.setenv("NODE", "doomed")
    cluster.doomed = cluster.add_node(**options)
    monkeypatch.delenv("NODE")
    yield cluster
    cluster.shutdown()


def test_ray_stores_the_same_episodes_also_when_a_node_is_killed(cli, write, cluster, tmp_path, monkeypatch):
    require("bwrap")
    options = ["collect", "--policy", "expert", "--seeds", "0:3", "--num-generations", 1]
    cli(*options, "--env", "swe")
    expected = cli.json("sql", QUERY.format("run1"))
    assert [row["reward"] for row in expected] == [1] * 3
    cli(*options, "--env", "swe", "--ray", cluster.address)
    assert cli.json("sql", QUERY.format("run2")) == expected

    def kill():
        while "doomed" not in nodes.read_text():
            time.sleep(0.1)
        cluster.remove_node(cluster.doomed, allow_graceful=False)

    (nodes := tmp_path / "nodes").touch()
    threading.Thread(target=kill, daemon=True).start()
    cli(*options, "--env", write("watched.py", WATCHED) + ":Watched", "--ray", cluster.address)
    assert cli.json("sql", QUERY.format("run3")) == expected
    assert set(nodes.read_text().split()) == {"head", "doomed"}

    class Where(grpoctl.Env):
        def __init__(self, word):
            self.word = word

        def reset(self, task):
            return [grpoctl.Message("user", "Where are you?")]

        def step(self, reply):
            return grpoctl.Step(reward=float("NODE" in os.environ and self.word == "sesame"), done=True)

    monkeypatch.setenv("WORD", "sesame")  # Only the driver has it.
    where = {"env": Where, "env_arg": {"word": "env:WORD"}}
    assert grpoctl.collect(**where, policy="noop", seeds=[0], ray=cluster.address)["mean_reward"] == 1


def test_a_worker_reads_the_data_once_for_all_its_episodes(cli, write, cluster):
    write("rows.txt", "One row")
    options = ["--env", write("counted.py", COUNTED) + ":Counted", "--seeds", "0:8", "--num-generations", 1]
    assert cli.json("collect", "--policy", "noop", *options, "--ray", cluster.address)["mean_reward"] == 1
    readings = cli.json("sql", "SELECT json_extract(messages, '$[2].content') AS reading FROM episodes")
    assert len(readings) == 8 and len({row["reading"] for row in readings}) <= 3  # Two workers, and one's successor.


def test_a_wrong_address_is_refused_at_once(cli):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert "no Ray cluster" in cli("collect", "--policy", "noop", "--ray", address, status=2).output

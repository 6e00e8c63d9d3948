import resource
import sqlite3
import subprocess
import sys
from functools import partial

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from stored_runs import episode, live_run

import grpoctl
from grpoctl import Message, Task
from grpoctl.core.episode import Episode, Turn
from grpoctl.registry import schema
from grpoctl.registry.episodes import EpisodeStore
from grpoctl.registry.home import open_home
from grpoctl.registry.runs import create_run

COLLECT = ["collect", "--policy", "expert", "--seeds", "0:2"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(text=st.text(st.characters(exclude_categories=["Cs"])) | st.just("a\ud800b"), reward=st.floats(-1e9, 1e9))
def test_an_episode_comes_back_as_it_was_stored(home, text, reward):
    episode = Episode(
        Task("t", {"answer": text}, 2**64, 1.0, "calm", "a:1"),
        messages=(Message("user", text, {"name": "x"}),),
        turns=(Turn((1, 2), (3,), (-0.1234567890123,), True),),
        reward=reward,
        parts={"a": reward},
        success=False,
        info={"note": text},
        graded=True,
        restarts=(1,),
    )
    with open_home(create=True) as opened, create_run(opened, None, kind="collect", settings={}, provenance={}) as run:
        EpisodeStore(opened, run.name).add(episode)
        assert EpisodeStore(opened, run.name).read() == [episode]


def test_the_views_have_the_contracts_columns(cli):
    cli(*COLLECT)
    assert cli.json("sql", "SELECT * FROM runs") == [
        {"name": "run1", "kind": "collect", "status": "done", "env": "extract", "model": "expert", "parent": None}
    ]
    columns = ["run", "step", "split", "task_id", "sample", "reward", "outcome", "error", "messages"]
    assert list(cli.json("sql", "SELECT * FROM episodes")[0])[:9] == columns
    assert list(cli.json("sql", "SELECT * FROM metrics")[0]) == ["run", "step", "name", "value"]
    roles = cli.json("sql", "SELECT DISTINCT json_extract(value, '$.role') AS role FROM episodes, json_each(messages)")
    assert roles == [{"role": "user"}, {"role": "assistant"}]
    assert cli.json("sql", "PRAGMA integrity_check") == [{"integrity_check": "ok"}]


def test_advantages_replace_those_of_their_step_alone_and_are_not_copied_with_their_episodes(cli):
    places = [(1, "train", 0), (1, "train", 1), (1, "val", 0), (2, "train", 0)]
    episodes = [episode(0, 1.0, step=step, split=split, sample=sample) for step, split, sample in places]
    with live_run("a", episodes, "train") as opened:
        store = EpisodeStore(opened, "a")
        store.set_advantages(1, {(0, 0): 9.0, (0, 1): 9.0})
        store.set_advantages(2, {(0, 0): 0.0})
        store.set_advantages(1, {(0, 0): -0.5})
        with live_run("copy", store.read(), "rescore"):
            rows = cli.json("sql", "SELECT * FROM episodes ORDER BY run, step, split, sample")
    assert [row["advantage"] for row in rows] == [-0.5, None, None, 0, *[None] * 4]


@pytest.mark.parametrize(
    "query", ["DELETE FROM episode_records", "DROP VIEW runs", "VACUUM INTO 'copy'", "PRAGMA user_version=3", "SELEC"]
)
def test_sql_only_reads(cli, query):
    cli(*COLLECT)
    assert "The query failed" in cli("sql", query, status=2).stderr
    assert cli.json("sql", "SELECT count(*) n, 1 n FROM episodes") == [{"n": 16, "n:1": 1}]


def test_a_later_releases_registry_is_refused_untouched(cli, home, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(schema.MIGRATIONS, "999_future", "CREATE TABLE future (x)")
        cli(*COLLECT)
    before = (home / "registry.db").read_bytes()
    assert "later grpoctl" in cli(*COLLECT, status=2).stderr
    assert (home / "registry.db").read_bytes() == before


def test_a_migration_that_fails_changes_nothing(cli, home, monkeypatch):
    cli(*COLLECT)
    with monkeypatch.context() as patch:
        patch.setitem(schema.MIGRATIONS, "002_bad", "DELETE FROM episode_records; CREATE TABLE half (x); NOT SQL")
        cli("runs", status=1)
    assert cli.json("sql", "SELECT count(*) AS n FROM episodes") == [{"n": 16}]
    db = sqlite3.connect(home / "registry.db")
    assert db.execute("SELECT count(*) FROM sqlite_master WHERE name = 'half'").fetchone() == (0,)
    db.close()


def test_names_are_unique_and_skip_those_taken(cli):
    assert [cli.json(*COLLECT, *more)["run"] for more in (["--name", "run2"], [])] == ["run2", "run3"]
    assert "There is a run named" in cli(*COLLECT, "--name", "RUN2", status=2).stderr


def test_a_disk_too_full_to_open_the_registry_is_named(cli):
    cli(*COLLECT)
    done = subprocess.run(
        [sys.executable, "-B", "-m", "grpoctl", "runs"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "is full. Free" in done.stderr


def work_of(look):
    """In SQLite's own steps, which unlike seconds do not depend on the machine."""
    steps, connect = [], sqlite3.connect

    def counting(*args, **options):
        db = connect(*args, **options)
        db.set_progress_handler(lambda: steps.append(1), 10)
        return db

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sqlite3, "connect", counting)
        look()
    return len(steps)


def test_show_does_no_more_work_in_a_larger_run(cli):
    cli(*COLLECT)
    filters = [{}, {"best": True}, {"worst": True}, {"errors": True}, {"task": "t7"}, {"step": 0, "split": "train"}]
    work = []
    for tasks in (range(2, 600), range(600, 6000)):
        with open_home() as opened:
            EpisodeStore(opened, "run1").add(*(Episode(Task(f"t{n}"), group=n, reward=n, graded=True) for n in tasks))
        work.append([work_of(partial(grpoctl.show, "run1", **wanted)) for wanted in filters])
    assert work[1] == pytest.approx(work[0], rel=0.05)
    assert grpoctl.show("run1")["stored_episodes"] == 16 + 5998

"""Homes that are read-only or damaged, and text that SQLite cannot hold."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from stored_runs import episode, live_run, store_run

from grpoctl.registry.legacy import PHRASES, describe, with_stable_keys

COLLECT = ["collect", "--policy", "expert", "--seeds", "0:2", "--num-generations", 2]
COMMANDS = """
import json, sys
from typer.testing import CliRunner
from grpoctl.cli import app
from grpoctl.phases.results import comparison, report
from grpoctl.registry import schema
from grpoctl.reporting import result_plots

comparison.comparison = result_plots.comparison = result_plots.overview = lambda *_, **__: b"a plot"
commands, migrations = json.loads(sys.argv[1])
schema.MIGRATIONS |= migrations
results = [CliRunner().invoke(app, [*map(str, command), "--json"]) for command in commands]
print(json.dumps([[result.exit_code, json.loads(result.stdout)] for result in results]))
"""


@pytest.fixture
def read_only(home, tmp_path):
    """Each command's status and JSON, in a process for which the home is mounted read-only: modes do not bind root."""
    if not shutil.which("bwrap") or subprocess.run(["bwrap", "--bind", "/", "/", "true"]).returncode:
        pytest.skip("bubblewrap does not run here")

    def run(*commands, migrations=None):
        mounted = ["bwrap", "--dev-bind", "/", "/", "--ro-bind", home, home]
        given = json.dumps([commands, migrations or {}])
        variables = os.environ | {"TMPDIR": str(tmp_path)}
        return json.loads(subprocess.check_output([*mounted, sys.executable, "-c", COMMANDS, given], env=variables))

    return run


def test_a_read_only_home_gives_the_same_answers_and_commands_that_write_say_so(cli, read_only):
    cli(*COLLECT)
    cli(*COLLECT, "--policy", "noop")
    looks = [["runs"], ["show", "run1"], ["sql", "SELECT * FROM episodes"]]
    writes = [COLLECT, ["resume", "run1"], ["rescore", "run1"], ["gc"], ["push", "run1", "--hub"]]
    *results, (_, compared), (_, reported) = read_only(
        *looks, *writes, ["compare", "run1", "run2"], ["report", "run1", "run2"]
    )
    assert results[: len(looks)] == [[0, cli.json(*look)] for look in looks]
    assert all(status == 2 and "is read-only" in said["error"] for status, said in results[len(looks) :])
    assert compared["delta"] == -1 and Path(compared["plot"]).read_bytes() == b"a plot"
    assert "run2 against run1" in Path(reported["files"]["report"]).read_text()


def test_a_read_only_home_shows_what_is_only_in_its_log_and_tells_live_from_killed(home, read_only):
    looks = [["sql", "SELECT status, (SELECT count(*) FROM episodes) AS n FROM runs"], ["runs"]]
    with live_run("a", [episode(0, 1.0)]):
        live = read_only(*looks)
        shutil.copytree(home, "snapshot", ignore=shutil.ignore_patterns("*-shm"))
    shutil.rmtree(home)
    shutil.move("snapshot", home)
    killed = read_only(*looks, migrations={"999_later": "CREATE VIEW later AS SELECT 1"})
    for status, ((_, rows), (_, runs)) in {"running": live, "interrupted": killed}.items():
        assert rows == [{"status": status, "n": 1}] and runs[0]["status"] == status


def test_the_first_releases_home_opens_read_only_and_has_no_advantages(home, read_only):
    shutil.copytree(Path(__file__).parents[1] / "homes/0.1.0/home", home, dirs_exist_ok=True)
    query = "SELECT count(*) > 0 AS episodes, count(advantage) AS advantages FROM episodes"
    counted, (_, shown) = read_only(["sql", query], ["show", "trained"])
    assert counted == [0, [{"episodes": 1, "advantages": 0}]] and shown["status"] == "done"


def overwrite_the_episodes(file):
    db = sqlite3.connect(file)
    (page,) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'episode_records'").fetchone()
    db.close()
    with file.open("r+b") as opened:
        opened.seek((page - 1) * 4096)
        opened.write(b"\xff" * 4096)


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_text("Not a database. " * 100),
        lambda file: os.truncate(file, 10_000),
        lambda file: os.truncate(file, 0),
        overwrite_the_episodes,
    ],
)
def test_a_damaged_registry_is_named_and_moving_it_away_begins_a_new_one(cli, home, damage):
    cli(*COLLECT)
    (home / "runs/run1/reward.png").write_text("kept")
    damage(home / "registry.db")
    for command in (["show", "run1"], ["sql", "SELECT messages FROM episodes"], COLLECT):
        said = cli(*command, status=1).stderr
        assert f"{home / 'registry.db'} is damaged" in said and "move registry.db* out" in said
    for file in home.glob("registry.db*"):
        shutil.move(file, ".")
    assert cli.json(*COLLECT)["scored"] == 4 and (home / "runs/run1/reward.png").read_text() == "kept"


def test_a_lone_surrogate_breaks_neither_the_manuals_query_nor_a_report(cli):
    store_run("a", [episode(0, 0.0, "half an emoji \ud83d, é")], error="It said \ud83d")
    query = "SELECT json_extract(messages, '$[#-1].content') AS reply FROM episodes WHERE reward = 0 LIMIT 5"
    assert cli.json("sql", query) == [{"reply": "half an emoji \ud83d, é"}]
    assert r"half an emoji \ud83d, é" in cli("sql", query).stdout
    assert cli.json("sql", "SELECT CAST(x'61ff' AS TEXT) AS bad") == [{"bad": r"a\xff"}]
    assert r"It said \ud83d" in cli("show", "a").stdout
    assert "half an emoji" in Path(cli.json("report", "a", "--episodes-out", "e.csv")["files"]["episodes"]).read_text()


def test_the_first_releases_provenance_gets_stable_keys_and_is_shown_with_its_own_too(cli, home):
    shutil.copytree(Path(__file__).parents[1] / "homes/0.1.0/home", home, dirs_exist_ok=True)
    with closing(sqlite3.connect(home / "registry.db")) as db:
        stored = {name: json.loads(text) for name, text in db.execute("SELECT name, provenance FROM run_records")}
    shown = {name: cli.json("show", name)["provenance"] for name in stored}
    inputs = {name: provenance.pop("inputs") for name, provenance in shown.items()}
    assert shown == stored
    assert inputs["warm"]["examples"] == stored["warm"]["pins"]["the examples"]
    assert set(inputs["trained"]) == {
        *("start_adapter", "model_folder", "data_file", "reward_code:score"),
        *("tokenizer", "tasks:train", "tasks:val", "tasks:test"),
    }


@pytest.mark.parametrize("name", ["score", "my tasks", "a:b", "{}"])
def test_every_phrase_that_was_a_key_leads_back_to_its_stable_key(name):
    keys = [f"{kind}:{name}" if "{}" in phrase else kind for kind, phrase in PHRASES.items()]
    for stored in (keys, map(describe, keys)):
        assert list(with_stable_keys({"pins": dict.fromkeys(stored)})["pins"]) == keys

"""`rm` and `rename`, and runs whose folder was removed by hand."""

import itertools
import json
import re
import shutil
from functools import partial
from pathlib import Path

import killer
import pytest
import torch
import typer.testing
from safetensors.torch import load_file
from stored_runs import episode, live_run, store_run

import grpoctl
from grpoctl.cli import app
from grpoctl.registry import files, moving
from grpoctl.registry.files import store_drawn, storing
from grpoctl.registry.home import Home, open_home
from grpoctl.registry.pushes import Push, record_push
from grpoctl.registry.runs import get_run, update_run

SMALL = ["--steps", 2, "--num-generations", 3, "--groups-per-step", 2, "--learning-rate", 0.01]
SMALL += ["--set", "checkpoint.save_steps=1"]


def statuses():
    return {run["name"]: run["status"] for run in grpoctl.runs()}


def dump():
    with open_home() as home:
        return "\n".join(home.db.iterdump())


def assert_whole(home):
    """Every indexed file is there as it was written, and every folder is a run's."""
    assert grpoctl.sql("PRAGMA foreign_key_check") == []
    for name in statuses():
        assert all(files.digest(Path(f["path"])) == f["sha256"] for f in grpoctl.show(name)["files"])
    assert {path.name for path in home.glob("runs/[!.]*")} == set(statuses())


def with_checkpoint(name, **keywords):
    store_run(name, [episode(0, 1.0), episode(1, 0.0)], kind="train", metrics={"loss": [0.5]}, **keywords)
    with open_home() as home:
        with storing(home, name, "checkpoint", "checkpoints/step-1", 1) as folder:
            folder.mkdir()
            (folder / "weights").write_bytes(bytes(5000))
        record_push(home, Push(name, 1, "someone/model", "model", "", "abc", "today"))


def answering(answer, *arguments):
    return typer.testing.CliRunner().invoke(app, ["rm", *arguments], input=answer)


def test_rm_says_what_it_frees_asks_and_leaves_nothing(cli, home):
    store_run("kept", [episode(0, 1.0)])
    before = dump()
    with_checkpoint("gone")
    for answer in ("n\n", "\n", ""):
        asked = answering(answer, "gone")
        assert asked.exit_code == 2 and "Nothing was removed" in asked.stderr and "gone" in statuses()
    assert "2 episodes, 1 checkpoints, 5.0 kB" in asked.stderr and "stays on the Hub: someone/model" in asked.stderr
    removed = json.loads(answering("y\n", "gone", "--json").stdout)
    assert (removed["removed"], removed["bytes"]) == (True, 5000)
    assert dump() == before and [path.name for path in home.glob("runs/*/*")] == [".lock"]
    assert "Did you mean 'kept'" in cli("rm", "kep", "--yes", status=2).stderr
    assert "Removed kept" in cli("rm", "kept", "--yes").stdout and statuses() == {}


def test_rm_of_a_folder_that_is_a_link_takes_only_the_link(home):
    with_checkpoint("far")
    (home / "runs/far").symlink_to(Path(shutil.move(home / "runs/far", "elsewhere")).resolve())
    grpoctl.rename("far", "near")
    assert_whole(home)
    assert grpoctl.rm("near")["bytes"] == 0 and Path("elsewhere/checkpoints/step-1/weights").exists()


def test_a_run_whose_folder_is_gone_keeps_the_name_under_which_it_can_be_put_back(cli, home):
    with_checkpoint("old")
    shutil.move(home / "runs/old", "elsewhere")
    assert "Put it back first" in cli("rename", "old", "new", status=2).stderr
    shutil.move("elsewhere", home / "runs/old")
    assert_whole(home)


LINKS = {
    "builds on it": lambda _: {"parent": "old"},
    "uses its weights": lambda _: {"settings": {"model.adapter": "old@1"}},
    "learns from its episodes": lambda _: {"settings": {"train.from_run": "old"}},
    "distils from it": lambda _: {"settings": {"distill.source": "old@1"}},
    "draws tasks by its results": lambda _: {"provenance": {"hashes": {}, "history_from": ["other", "old"]}},
    "holds its episodes": lambda _: {"provenance": {"hashes": {}, "cut_short": "old"}},
    "reads a file in its folder": lambda home: {"settings": {"mix.a.data.path": f"{home}/runs/old/rows.jsonl"}},
}


@pytest.mark.parametrize("how", LINKS)
def test_a_run_that_another_builds_on_is_not_removed_and_is_followed(cli, home, how):
    with_checkpoint("old")
    store_run("child", **LINKS[how](home))
    store_run("grandchild", parent="child")
    assert cli("rm", "old", "--yes", status=2).stderr.splitlines() == [
        f"Error: old is needed: child {how}.",
        "To remove it with all that builds on it: grpoctl rm old child grandchild",
    ]
    before = dump()
    assert cli.json("rename", "old", "new") == {"run": "new", "was": "old", "followed": ["child"]}
    assert dump() == re.sub(r"\bold\b(?!\.run)", "new", before)
    assert_whole(home)
    cli("rm", "new", "child", "grandchild", "--yes")
    assert statuses() == {}


def test_what_only_looks_like_a_link_is_left_alone(home):
    with_checkpoint("old")
    settings = {"model.adapter": "old-2@1", "data.path": f"{home}/runs/old.2/rows.jsonl", "rollout.system": "old"}
    store_run("other", settings=settings | {"distill.source": "old", "distill.server": "http://127.0.0.1:1"})
    before = grpoctl.show("other")
    assert grpoctl.rename("old", "new")["followed"] == [] and grpoctl.show("other") == before
    grpoctl.rename("new", "old")
    assert grpoctl.rm("old")["removed"]


def test_a_sweep_keeps_its_candidates_until_it_has_a_winner(cli, home):
    store_run("search", kind="sweep")
    with open_home() as opened:
        place = {"hashes": {}, "sweep": {"owner": get_run(opened, "search").owner}}
        for name in ("won", "lost"):
            with_checkpoint(name, provenance=place)
        assert "search still has it as a candidate" in cli("rm", "lost", "--yes", status=2).stderr
        winner = {"run": "won", "adapter": "runs/won/checkpoints/step-1"}
        update_run(opened, "search", result={"best": "won", "runs": [{"run": "won"}], "winner": winner})
        cli("rm", "lost", "--yes")
        assert "grpoctl rm search won" in cli("rm", "search", "--yes", status=2).stderr
        cli("rename", "won", "top")
        assert "won" not in json.dumps(get_run(opened, "search").result)
    assert "search has it as its winner" in cli("rm", "top", "--yes", status=2).stderr


def test_what_is_live_is_refused_and_nothing_changes(cli):
    with_checkpoint("old")
    with live_run("child", parent="old"):
        before = dump()
        for command in (["rm", "child", "-y"], ["rm", "old", "child", "-y"], ["rename", "old", "new"]):
            assert "child is running in another process" in cli(*command, status=2).stderr
        assert dump() == before
        store_run("apart")
        cli("rename", "apart", "aside")


def test_a_new_name_must_be_valid_and_free(cli, home):
    with_checkpoint("old")
    store_run("taken")
    (home / "runs/mine").mkdir()
    (home / "runs/mine/notes.txt").touch()
    refusals = {"../x": "cannot name a run", "a@1": "cannot name", "TAKEN": "There is a run", "mine": "files of no run"}
    for name, refusal in (refusals | {"old": "There is a run"}).items():
        assert refusal in cli("rename", "old", name, status=2).stderr
    assert "old is now Old." in cli("rename", "old", "Old").stdout
    with_checkpoint("child", settings={"model.name": f"{home}/runs/Old/checkpoints/step-1"})
    assert "as their base model" in cli("rename", "Old", "new", status=2).stderr


def killed_at(moment, command):
    """Kill the command before a write: a transaction, a sync, a move, a removal, or a statement that changes rows."""
    left = moment

    def tick(statement="UPDATE"):
        nonlocal left
        if statement.startswith(("UPDATE", "DELETE", "COMMIT")) and (left := left - 1) == 0:
            killer.kill(0)

    def counted(function):
        return lambda *args, **keywords: tick() or function(*args, **keywords)

    def traced(home, transaction=Home.transaction):
        home.db.set_trace_callback(tick)
        return transaction(home)

    def work():
        Home.transaction, files._sync, moving.move = counted(traced), counted(files._sync), counted(moving.move)
        Path.rename, shutil.rmtree = counted(Path.rename), counted(shutil.rmtree)
        command()

    return killer.forked(work)[0]


@pytest.mark.parametrize("command", [partial(grpoctl.rename, "old", "new"), partial(grpoctl.rm, "old", "child")])
def test_a_kill_at_any_write_leaves_the_home_as_it_was_or_as_it_will_be(home, command):
    with_checkpoint("old")
    with_checkpoint("child", parent="old", settings={"model.adapter": "old@1"})
    before, saved, seen = dump(), shutil.copytree(home, "saved"), []
    for moment in itertools.count(1):
        status = killed_at(moment, command)
        assert_whole(home)
        seen.append(dump())
        grpoctl.gc()
        assert list(home.glob("runs/.moving/*")) == []
        shutil.rmtree(home)
        shutil.copytree(saved, home)
        if status != killer.KILLED:
            break
    assert status == 0 and set(seen) == {before, seen[-1]} and seen.count(before) > 10 and seen.count(seen[-1]) > 1


def weights(home, run, step):
    return load_file(home / f"runs/{run}/checkpoints/step-{step}/adapter_model.safetensors")


def test_a_renamed_family_goes_on_as_if_it_had_kept_its_names(cli, home, letters):
    cli("collect", *letters, "--num-generations", 3, "--set", "rollout.max_tasks=6", "--name", "played")
    cli("train", "--from-run", "played", *SMALL, "--name", "first")
    distilled = ["--distill-from", "first@1", "--set", "distill.weight=0.5"]
    cli("train", "--adapter", "first", *distilled, *SMALL, "--name", "kid")
    cli("train", *letters, "--curriculum", "history", *SMALL, "--name", "steered")
    cli("rescore", "first", "--name", "regraded")
    compared = cli.json("compare", "first@1", "first", "--force")
    twin = Path(shutil.copytree(home, "twin"))
    assert grpoctl.rename("played", "p")["followed"] == ["first", "steered", "regraded"]
    assert {"kid", "regraded"} < set(grpoctl.rename("first", "f")["followed"])
    assert not re.search(r"""['"/:](played|first)['"/@]""", dump())
    runs = statuses()
    assert cli.json("compare", "f@1", "f", "--force")["delta"] == compared["delta"] and statuses() == runs
    with open_home() as opened:
        update_run(opened, "regraded", status="interrupted")
    assert cli.json("resume", "regraded")["source"] == "f"
    for run in ("kid", "steered", "f"):
        cli("resume", run, "--steps", 3)
    assert_whole(home)
    with open_home() as opened:
        update_run(opened, "regraded", status="interrupted")
    cli("rename", "f", "g")
    assert "the episodes of g changed" in cli("resume", "regraded", status=2).stderr
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRPOCTL_HOME", str(twin))
        for run, renamed in {"kid": "kid", "steered": "steered", "first": "g"}.items():
            cli("resume", run, "--steps", 3)
            torch.testing.assert_close(weights(home, renamed, 3), weights(twin, run, 3), atol=0, rtol=0)


def test_a_rescore_of_a_rescore_resumes_after_the_first_run_is_renamed(cli):
    cli("collect", "--policy", "expert", "--env", "extract", "--seeds", "0:2", "--num-generations", 1)
    cli("rescore", "run1")
    cli("rescore", "run2")
    cli("rename", "run1", "played")
    with open_home() as opened:
        update_run(opened, "run3", status="interrupted")
    assert cli.json("resume", "run3")["mean_reward"] == 1


def test_a_run_whose_folder_was_removed_is_missing_until_it_is_made_again(cli, home, letters):
    cli("train", *letters, *SMALL)
    cli("collect", "--policy", "expert", "--env", "extract", "--seeds", "0:2")
    trained = {name: weight.clone() for name, weight in weights(home, "run1", 2).items()}
    shutil.rmtree(home / "runs")
    cli("gc")
    with open_home() as opened:
        store_drawn(opened, "run1", "reward.png", b"a curve")
    assert statuses() == {"run1": "missing", "run2": "missing"}
    assert "To forget the run: grpoctl rm run1" in cli("show", "run1").stdout
    assert "was removed. To remake it" in cli("eval", "run1", status=2).stderr
    for run in ("run1", "run2"):
        cli("resume", run)
    cli("rename", "run2", "listed")
    assert statuses() == {"run1": "done", "listed": "done"}
    torch.testing.assert_close(weights(home, "run1", 2), trained, atol=1e-5, rtol=0)
    shutil.rmtree(home / "runs/run1")
    assert grpoctl.rm("run1")["bytes"] == 0 and statuses() == {"listed": "done"}

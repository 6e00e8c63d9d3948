import json
import sys

import pytest
from warm_starts import ROWS, save_rows

import grpoctl


@pytest.fixture(autouse=True)
def offline(home, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / "wandb-own"))


def in_registry():
    return sorted((row["name"], row["step"], row["value"]) for row in grpoctl.sql("SELECT * FROM metrics"))


def in_tensorboard(folder):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    events = [event for file in folder.glob("tensorboard/*") for event in EventFileLoader(str(file)).Load()]
    return sorted((v.tag, event.step, make_ndarray(v.tensor).item()) for event in events for v in event.summary.value)


def wandb_records(file):
    """The file is a LevelDB log: a header, then pieces of records in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = file.read_bytes(), 7, b""
    while at < len(data):
        at += room if (room := -at % 32768) < 7 else 0
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def in_wandb(folder):
    records = [record for file in folder.glob("wandb/offline-run-*/*.wandb") for record in wandb_records(file)]
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    rows = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item} for record in records]
    return sorted((name, row["step"], row[name]) for row in rows for name in row if name != "step" and name[0] != "_")


def assert_same(sent, stored):
    assert stored and [row[:2] for row in sent] == [row[:2] for row in stored]
    assert [row[2] for row in sent] == pytest.approx([row[2] for row in stored], rel=1e-6)


def interrupt(event):
    if event.stage == "Training" and event.done == 3:
        raise KeyboardInterrupt


def test_both_get_every_metric_once_across_a_resume(home, tiny_model):
    import wandb

    settings = {"model.name": tiny_model, "warm_start.data": save_rows(ROWS), "run.report_to": "wandb,tensorboard"}
    try:
        with pytest.raises(KeyboardInterrupt):
            grpoctl.sft(settings | {"train.steps": 4, "checkpoint.save_steps": 2}, on_progress=interrupt)
        wandb.teardown()  # As the end of the process would.
        grpoctl.resume("run1")  # It takes step 3 again.
    finally:
        wandb.teardown()
    assert_same(in_tensorboard(home / "runs/run1"), in_registry())
    assert_same(in_wandb(home / "runs/run1"), in_registry())


SCRIPTED = ["--policy", "expert", "--seeds", "0:2", "--set", "run.report_to=tensorboard"]


@pytest.mark.parametrize("command", ["collect", "eval"])
def test_a_pass_reports_its_figures(cli, home, command):
    cli(command, *SCRIPTED)
    assert_same(in_tensorboard(home / "runs/run1"), in_registry())


def test_training_reports_its_steps_validations_and_test(cli, home, letters):
    cli("train", *letters, "--steps", 1, "--groups-per-step", 1, "--set", "run.report_to=tensorboard")
    assert {"loss", "val/reward", "test/reward"} <= {name for name, _, _ in in_registry()}
    assert_same(in_tensorboard(home / "runs/run1"), in_registry())


@pytest.mark.parametrize(("name", "module"), [("wandb", "wandb"), ("tensorboard", "tensorboard.summary")])
def test_a_missing_extra_gives_its_install_line_before_weights_load(cli, letters, monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr("grpoctl.session.weights.Weights.load", lambda *_, **__: pytest.fail("weights loaded"))
    assert f"pip install '.[{name}]'" in cli("train", *letters, "--set", f"run.report_to={name}", status=2).stderr
    assert cli.json("runs") == []


@pytest.mark.parametrize("method", ["__init__", "add_scalar", "close"])
def test_a_failing_tracker_warns_and_the_run_goes_on(cli, monkeypatch, method):
    def fail(*_):
        raise OSError("no room")

    monkeypatch.setattr(f"tensorboard.summary.Writer.{method}", fail)
    assert "Warning: tensorboard failed" in cli("collect", *SCRIPTED).stderr
    assert ("reward", 0, 1.0) in in_registry() and cli.json("runs")[0]["status"] == "done"

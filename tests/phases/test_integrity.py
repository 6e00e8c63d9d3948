"""Ways in which a run could lose a user's files, or report a figure that is not what it seems."""

import json
import shutil
from pathlib import Path

import pytest

from grpoctl.registry.home import open_home
from grpoctl.registry.metrics import record_metrics

QUICK = ["--num-generations", 2, "--groups-per-step", 2, "--steps", 1]
FLAKY = """
    from pathlib import Path

    def score(completions, prompts):
        if Path("broken").exists() and prompts[0] == Path("broken").read_text():
            raise OSError("down")
        return list(map(len, completions))
"""


def test_tasks_that_the_start_trained_on_are_not_held_out(cli, letters, write, tiny_model):
    rows = [{"prompt": f"say  {n}.", "completion": "a"} for n in range(30)]
    write("examples.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    cli("sft", "--data", "examples.jsonl", "--model", tiny_model, "--steps", 1)
    assert "the starting policy trained on them" in cli("train", *letters, *QUICK, "--adapter", "run1").output
    query = "SELECT json_extract(messages, '$[0].content') AS prompt FROM episodes WHERE split != 'train'"
    assert min(int(row["prompt"][4:-1]) for row in cli.json("sql", query)) >= 30
    assert cli.json("eval", "run1", *letters)["seen_in_training"] == 30
    assert cli.json("eval", "run1", *letters, "--system", "Be brief.")["seen_in_training"] == 30


def test_a_folder_that_is_already_there_is_left_alone(cli, home):
    (home / "runs/run1").mkdir(parents=True)
    (home / "runs/run1/notes.txt").write_text("Mine.")
    cli("collect", "--policy", "noop", "--task-ids", "none", status=2)
    cli("collect", "--policy", "noop", "--name", "run1", status=2)
    assert cli.json("collect", "--policy", "noop", "--seeds", "0")["run"] == "run2"
    assert (home / "runs/run1/notes.txt").read_text() == "Mine."


def test_gc_keeps_a_users_copy_of_a_checkpoint(cli, home, letters):
    checkpoint = Path(cli.json("train", *letters, *QUICK)["adapter"])
    copies = [shutil.copytree(checkpoint, checkpoint.with_name(name)) for name in ("step-1-keep", "step-9")]
    cli("gc")
    assert [copy.exists() for copy in copies] == [True, False]


def test_a_refused_extension_leaves_the_run_as_it_was(cli, letters, tiny_model):
    model = Path(shutil.copytree(tiny_model, "model"))
    cli("train", *letters, *QUICK, "--model", model)
    before = cli.json("show", "run1")
    (model / "tokenizer.json").rename("elsewhere")
    cli("resume", "run1", "--steps", 3, status=2)
    assert cli.json("show", "run1") == before
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert "the model's folder changed" in cli("resume", "run1", "--steps", 3, status=2).output


def test_what_cannot_be_meant_is_refused(cli, letters):
    cli("collect", *letters, "--seeds", "0", "--num-generations", 2)
    assert "--from-run run1" in cli("train", "--from-dpo", "run1", status=2).output
    assert "does not read --eval-data" in cli("train", "--env", "extract", "--eval-data", "x.jsonl", status=2).output
    assert "Unknown setting 'name'" in cli("collect", "--set", "name=5", status=2).output
    cli("train", *letters, *QUICK)
    with open_home() as opened, opened.transaction() as db:
        db.execute("UPDATE run_records SET status = 'interrupted', result = NULL WHERE name = 'run2'")
    assert "run2@last" in cli("compare", "run1", "run2", status=2).output


def test_errors_do_not_make_a_checkpoint_the_best(cli, letters):
    cli("train", *letters, *QUICK, "--steps", 2, "--set", "eval.eval_steps=1")
    with open_home() as opened:
        for step, (reward, errors) in enumerate([(0.1, 0), (0.6, 0), (0.9, 5)]):
            figures = {"val/reward": reward, "val/errors": errors, "val/scored": 6 - errors}
            record_metrics(opened, "run1", step, figures, replace=True)
    assert cli.json("show", cli.json("eval", "run1@best")["run"])["parent_step"] == 1


def test_an_error_in_the_final_test_is_tried_again(cli, letters, write):
    write("letters.py", FLAKY)
    cli("train", *letters, *QUICK)
    query = "SELECT json_extract(messages, '$[0].content') AS prompt FROM episodes WHERE split = 'test'"
    write("broken", cli.json("sql", query)[0]["prompt"])
    assert cli.json("train", *letters, *QUICK)["test"]["errors"] == 1
    Path("broken").unlink()
    assert cli.json("resume", "run2")["test"] == cli.json("show", "run1")["result"]["test"]
    assert cli.json("show", "run2")["metrics"]["test/errors"] == [[0, 0], [1, 0]]


def test_tasks_whose_columns_changed_are_not_paired_unasked(cli, letters, write):
    for gold in "ab":
        write("letters.jsonl", "".join(json.dumps({"prompt": f"Say {n}.", "gold": gold}) + "\n" for n in range(9)))
        cli("collect", *letters, "--num-generations", 2)
    assert "the columns of 9 task(s) differ" in cli("compare", "run1", "run2", status=2).output
    assert "other data" in cli("train", *letters, "--from-run", "run1", status=2).output


@pytest.mark.parametrize("same", [True, False])
def test_a_models_settings_pass_only_to_that_model(cli, letters, tiny_models, same):
    cli("collect", *letters, "--seeds", "0", "--num-generations", 1, "--trust-remote-code")
    cli("eval", "run1", "--seeds", "0", "--model", tiny_models("llama" if same else "qwen2"))
    assert cli.json("show", "run2")["settings"]["model"]["trust_remote_code"] == same


def test_a_projects_config_does_not_undo_a_runs_splits(cli, letters, write):
    write("grpoctl.toml", '[data]\npath = "letters.jsonl"\n')
    tested = cli.json("train", *letters[:2], *letters[4:], *QUICK)["test"]["tasks"]
    assert cli.json("eval", "run1")["tasks"] == tested < 60

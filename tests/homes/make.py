"""Keeps a small home as this version writes it: python tests/homes/make.py. A released one is never made again."""

import json
import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tiny import make_model

import grpoctl
from grpoctl.reporting import plots, sweep_plot
from grpoctl.session.settings import configuration

QUERIES = [
    "SELECT * FROM runs",
    "SELECT * FROM episodes ORDER BY 1, 2, 3, 4, 5",
    "SELECT * FROM metrics ORDER BY 1, 2, 3",
    "SELECT * FROM settings ORDER BY 1, 2",
]
LETTERS = """def score(completion):
    return sum(map(ord, completion)) % 5 / 4
"""


class Stop(BaseException):
    pass


def stop_at_step_2(event):
    if event.stage == "Training" and event.done == 2:
        raise Stop


def fill():
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(make_model(Path(scratch), **shape), "model")
    Path("prompts.txt").write_text("".join(f"Say {n}.\n" for n in range(24)))
    Path("reward.py").write_text(LETTERS)
    task = {"model.name": "model", "data.path": "prompts.txt", "reward.functions": ["reward.py:score"], "lora.r": 1}
    task |= {"rollout.num_generations": 2, "rollout.max_new_tokens": 3, "rollout.seeds": "0:8"}
    grpoctl.collect(task, name="played")
    grpoctl.sft({"train.from_run": "played", "train.steps": 1}, name="warm")
    sizes = {"model.adapter": "warm", "train.groups_per_step": 2, "train.learning_rate": 0.01, "train.steps": 2}
    grpoctl.train(sizes, name="trained")
    with suppress(Stop):
        grpoctl.train(sizes | {"checkpoint.save_steps": 1}, name="stopped", on_progress=stop_at_step_2)
    Path("watched.txt").write_text("".join(f"Spell {n}.\n" for n in range(4)))
    mixture = {"data": ["prompts.txt@1", "watched.txt@0"], "reward": "reward.py:score", "model": "model"}
    small = {"lora.r": 1, "rollout.num_generations": 2, "rollout.max_new_tokens": 3, "train.groups_per_step": 2}
    grpoctl.sweep(small, try_={"train.learning_rate": [0.01, 0.02]}, steps=1, name="swept", **mixture)
    Path("rows.json").write_text(json.dumps({query: grpoctl.sql(query) for query in QUERIES}))


if __name__ == "__main__":
    (folder := Path(__file__).resolve().with_name(version("grpoctl"))).mkdir()
    os.chdir(folder)
    os.environ["GRPOCTL_HOME"] = "home"
    configuration.normalised = dict  # Paths stay relative, so that the home can be resumed wherever it is copied.
    # Pictures would be most of its size.
    plots.training_panels = plots.reward_curve = sweep_plot.sweep_plot = lambda *_: b"\x89PNG"
    fill()
    with closing(sqlite3.connect("home/registry.db")) as db:
        db.execute("VACUUM")
    for leftover in ("home/cache", "__pycache__"):
        shutil.rmtree(leftover, ignore_errors=True)

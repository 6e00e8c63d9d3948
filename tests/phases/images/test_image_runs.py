import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny_vision import picture, png

import grpoctl
from grpoctl import Image

TRAIN = ["--steps", 3, "--groups-per-step", 2, "--learning-rate", 0.01, "--holdout", 0, "--set", "train.guard=false"]
KILLED = """
    import os, signal, sys
    from grpoctl.cli import app
    from grpoctl.registry.episodes import EpisodeStore

    add = EpisodeStore.add
    def add_or_die(store, *episodes):
        add(store, *episodes)
        if store.count() == 14:
            os.kill(os.getpid(), signal.SIGKILL)
    EpisodeStore.add = add_or_die
    app(sys.argv[1:])
"""


def stored(home):
    return sorted(file.read_bytes() for file in (home / "images").glob("*"))


def test_a_killed_run_resumes_exactly_but_not_with_other_pictures(cli, write, pictures, episodes, home):
    options = [*pictures, *TRAIN, "--set", "checkpoint.save_steps=1"]
    killed = subprocess.run([sys.executable, write("killed.py", KILLED), "train", *map(str, options)], check=False)
    assert killed.returncode == -9
    Path("4.png").write_bytes(png(40))
    assert "the images in the train split changed" in " ".join(cli("resume", "run1", status=2).output.split())
    Path("4.png").write_bytes(png(4))
    resumed, unbroken = cli.json("resume", "run1"), cli.json("train", *options)
    assert [e.messages for e in episodes("run1")] == [e.messages for e in episodes("run2")]
    adapters = (load_file(Path(run["adapter"], "adapter_model.safetensors")) for run in (resumed, unbroken))
    torch.testing.assert_close(*adapters, atol=1e-5, rtol=0)


def test_images_are_stored_once_shown_and_freed_with_their_last_run(cli, pictures, home):
    cli("collect", *pictures, "--seeds", "0:2")
    cli("collect", *pictures, "--seeds", "0:3")
    Image.of(png(9)).store()
    cli("gc")
    assert stored(home) == sorted(map(png, range(3)))
    assert f"[image{home}/images/{Image.of(png(0))}]" in "".join(cli("show", "run1").output.split())
    assert "[4 image tokens]" in cli.json("show", "run1", "--tokens")["episodes"][0]["tokens"][0]["text"]
    cli("rm", "run2", "--yes")
    assert stored(home) == sorted(map(png, range(2)))
    cli("rm", "run1", "--yes")
    assert stored(home) == []


def test_rewards_get_files_also_once_the_originals_are_gone(cli, write, pictures, episodes):
    write("size.py", "def score(completion, images):\n    return sum(open(images[0], 'rb').read())\n")
    cli("collect", *pictures, "--seeds", "0:1")
    Path("0.png").unlink()
    cli("rescore", "run1", "--reward", "size.py:score")
    assert [episode.reward for episode in episodes("run2")] == [sum(png(0))] * 3


def test_pictures_in_memory_are_held_out_apart_and_outlive_gc(pictures, episodes, home):
    rows = [{"prompt": "What?", "image": picture(n) if n else "0.png"} for n in range(8)]
    small = {"steps": 1, "groups_per_step": 2, "num_generations": 2, "max_new_tokens": 2}
    grpoctl.train(model=pictures[1], data=rows, reward=pictures[5], **small)
    seen = [{e.messages[0].images for e in episodes(split=split)} for split in ("train", "val", "test")]
    assert all(seen) and sum(map(len, seen)) == len(set().union(*seen))
    before = stored(home)
    grpoctl.gc()
    assert stored(home) == before and len(before) >= 7


def test_sft_learns_from_the_picture(cli, write, pictures, episodes):
    rows = [{"prompt": "What?", "image": f"{n}.png", "completion": "xy"[n]} for n in range(2)]
    write("pairs.jsonl", "\n".join(map(json.dumps, rows)))
    cli("sft", "--model", pictures[1], "--data", "pairs.jsonl", "--steps", 25, "--learning-rate", 0.02)
    cli("eval", "run1", *pictures[2:8], "--seeds", "0:2")
    assert [episode.messages[-1].content for episode in episodes("run2")] == ["x", "y"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda text, seeing: ["--model", text], "reads only text"),
        (lambda text, seeing: ["--model", seeing("gemma3")], "cannot show images to gemma3 models"),
        (lambda text, seeing: ["--sampler", "vllm", "--server", "SERVER"], "a server is sent only token ids"),
        (lambda text, seeing: ["--distill-from", seeing("llava")], "does not take images as the policy does"),
        (lambda text, seeing: ["--chat-template", f"{text}/chat_template.jinja"], "shows 0 of the 1 images"),
    ],
)
def test_what_cannot_carry_an_image_is_refused_by_row_before_weights_load(
    cli, pictures, tiny_model, seeing_models, server, monkeypatch, options, cause
):
    monkeypatch.setattr("grpoctl.models.policy.load_weights", None)
    given = [server.url if option == "SERVER" else option for option in options(tiny_model, seeing_models)]
    said = " ".join(cli("train", *pictures, *TRAIN, *given, status=2).output.split())
    assert cause in said and "rows.jsonl:1" in said


def test_a_mistyped_option_of_the_processor_is_refused(cli, pictures):
    said = cli("collect", *pictures, "--set", "model.processor_kwargs.do_image_spliting=false", status=2).output
    assert "'do_image_splitting'" in said


def test_the_example_gives_a_blind_policy_half_and_its_control_gives_any_rule_half(home):
    for folder, options in {"real": [], "control": ["--shuffled"]}.items():
        script = Path(__file__).parents[3] / "examples/shapes.py"
        subprocess.run([sys.executable, script, folder, "--sizes", "4", "4", "4", *options], check=True)
    real, control = (grpoctl.read_tasks(f"{folder}/shapes.jsonl") for folder in ("real", "control"))
    assert [task.data["images"] for task in real] == [task.data["images"] for task in control]
    pairs = Counter((one.data["answer"], other.data["answer"]) for one, other in zip(real, control, strict=True))
    assert list(pairs.values()) == [3] * 4

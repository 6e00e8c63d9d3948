import json
import shutil
from pathlib import Path

import pytest
import stock
from huggingface_hub import ModelCard


def follow(folder, monkeypatch):
    with monkeypatch.context() as inside:
        inside.chdir(folder)
        return stock.follow(Path("README.md").read_text())


def test_an_export_gives_the_trained_policy_without_the_home(cli, train, live, home, monkeypatch):
    train()
    cli("export", "run1", "--out", "a/b")
    shutil.rmtree(home)
    assert stock.gap(follow("a/b", monkeypatch)["logprobs"], live[-1].logprobs) < 1e-4
    assert {file.suffix for file in Path("a/b").iterdir()} == {".json", ".safetensors", ".md", ".png"}
    assert list(Path("a").iterdir()) == [Path("a/b")]


def test_the_card_has_results_only_for_the_checkpoint_that_was_tested(cli, train):
    train()
    result = train("--adapter", "run1", "--holdout", 0.1, "--beta", 0.07, checkpoint__save_steps=1)
    assert result["checkpoint"] == 2
    cli("export", "run2", "--out", "tested")
    cli("export", "run2@1", "--out", "untested")
    tested, untested = (ModelCard.load(f"{folder}/README.md") for folder in ("tested", "untested"))
    start, test = ("{mean_reward:.3f} [{ci_low:.3f}, {ci_high:.3f}]".format(**result[key]) for key in ("start", "test"))
    assert f"| reward | {start} | {test} |" in tested.text
    assert f"**{result['difference']['verdict']}**" in tested.text
    assert "no held-out result" in untested.text and start not in untested.text
    assert json.loads(Path("untested/grpoctl.json").read_text())["result"] is None
    for text in ("| `run2` | GRPO | `prompts` | `run1@2` |", "| `grpo.beta` | `0.07` |", "](reward.png)"):
        assert text in tested.text
    assert tested.data.library_name == "peft"


def test_a_folder_that_is_not_empty_needs_force_and_keeps_what_is_not_ours(cli, train, write, tiny_model):
    checkpoint = train()["adapter"]
    cli("export", "run1", "--out", "out")
    write("out/notes.txt", "mine")
    write("out/config.json", "{}")
    cli("export", "run1", "--out", "out", "--force")
    assert Path("out/config.json").exists()
    before = {file.name: file.read_bytes() for file in Path("out").iterdir()}
    assert "--force" in cli("export", "run1", "--out", "out", "--merged", status=2).stderr
    assert {file.name: file.read_bytes() for file in Path("out").iterdir()} == before
    cli("export", "run1", "--out", "out", "--merged", "--force")
    assert Path("out/notes.txt").read_text() == "mine"
    assert not list(Path("out").glob("adapter_*"))
    assert "is a file" in cli("export", "run1", "--out", "out/notes.txt", status=2).stderr
    for source in (checkpoint, tiny_model):
        assert "exported from" in cli("export", "run1", "--out", source, "--force", status=2).stderr


@pytest.mark.parametrize(
    ("changes", "settings"),
    [({}, {}), ({}, {"model__load_in_4bit": True}), ({"tie_word_embeddings": True}, {"lora__targets": "lm_head"})],
)
def test_a_merged_model_gives_the_trained_policy(cli, train, live, tiny_models, monkeypatch, changes, settings):
    train("--model", tiny_models(**changes), **settings)
    gap = cli.json("export", "run1", "--out", "out", "--merged")["logprob_gap"]
    assert gap["mean"] <= gap["max"] < 1e-4
    assert stock.gap(follow("out", monkeypatch)["logprobs"], live[-1].logprobs) < 1e-4


def test_the_gap_shows_what_merging_in_bf16_rounds_away(cli, train):
    train(model__dtype="bf16")
    gap = cli.json("export", "run1", "--out", "out", "--merged")["logprob_gap"]
    assert 1e-3 < gap["max"] < 1
    assert f"{gap['max']:.2g} at most" in Path("out/README.md").read_text()


def test_a_run_that_trained_all_weights_exports_a_whole_model(cli, train, live, monkeypatch):
    train(lora__enabled=False)
    assert cli.json("export", "run1", "--out", "out", "--merged")["logprob_gap"] is None
    assert stock.gap(follow("out", monkeypatch)["logprobs"], live[-1].logprobs) < 1e-4


def test_a_folder_made_by_stock_peft_can_be_merged(cli, tiny_model, monkeypatch):
    adapter = stock.make_adapter(tiny_model, "theirs", use_dora=True)
    assert cli.json("export", adapter, "--out", "out", "--merged")["logprob_gap"]["max"] < 1e-4
    assert stock.gap(follow("out", monkeypatch)["logprobs"], stock.logprobs(stock.load(tiny_model, adapter))) < 1e-4


def test_the_chat_template_that_trained_ships_though_its_file_has_changed(cli, train, letters, write, monkeypatch):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    train("--chat-template", write("own.jinja", template + "{% if add_generation_prompt %}assistant: {% endif %}"))
    Path("own.jinja").unlink()
    for options in (["--out", "out"], ["--out", "merged", "--merged"]):
        cli("export", "run1", *options)
        assert follow(options[1], monkeypatch)["prompt"] == "user: hello<|im_end|>"
    assert "--chat-template" in cli("eval", "out", *letters, "--seeds", "0:1").stderr

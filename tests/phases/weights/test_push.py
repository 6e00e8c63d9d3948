import json
from itertools import repeat
from pathlib import Path

import pytest
import stock
from hub_server import READ_TOKEN, TOKEN

import grpoctl

REPO = "tester/llama-prompts-run1"
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}<|im_end|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}[assistant] {% endif %}"


def put_on_the_hub(hub, name, folder):
    return hub.add(name, {file.name: file.read_bytes() for file in Path(folder).iterdir()})


def test_a_bare_push_sends_the_latest_training_run_privately_and_records_its_commit(cli, train, letters, hub):
    result = train("--holdout", 0.1)
    cli("collect", *letters, "--seeds", "0:1")
    pushed = cli.json("push", "--hub")
    repo = hub.repos["model", REPO]
    assert repo.private
    expected = {"adapter_config.json", "adapter_model.safetensors", "README.md", "grpoctl.json"}
    assert set(repo.files) == expected | {"reward.png", "training.png", ".gitattributes"}
    assert repo.files["adapter_model.safetensors"] == Path(result["adapter"], "adapter_model.safetensors").read_bytes()
    assert pushed["commit"] == repo.head == cli.json("show", "run1")["pushes"][0]["commit_id"]
    assert f"{REPO}, commit {repo.head}" in cli("show", "run1").stdout


def test_each_cards_own_lines_give_the_trained_log_probs_in_a_new_process(
    cli, train, write, live, hub, tiny_model, tmp_path
):
    base = put_on_the_hub(hub, "tester/base", tiny_model)
    revision, start = base.head, stock.make_adapter(tiny_model, tmp_path / "start", rank_pattern={"v_proj": 2})
    on_hub = ["--model", "tester/base"]
    cases = {
        "plain": (on_hub, {}, []),
        "stacked": (["--adapter", start], {"lora__stack": True, "lora__use_rslora": True, "lora__r": 8}, []),
        "4-bit": (on_hub, {"model__load_in_4bit": True}, []),
        "space": (on_hub, {}, ["--space", "tester/demo/adapters/one"]),
        "template": ([*on_hub, "--chat-template", write("own.jinja", TEMPLATE)], {}, []),
        "all-weights": (on_hub, {"lora__enabled": False}, []),
    }
    cards = []
    for name, (options, settings, where) in cases.items():
        train("--name", name, *options, **settings)
        sent = cli.json("push", name, "--hub", *where)
        card = hub.repos[sent["repo_type"], sent["repo"]].files[f"{sent['folder']}/README.md".lstrip("/")]
        cards.append((card.decode(), str(Path(tiny_model).parent)))
    base.commit({"README.md": b"The base moved on."})
    assert f'revision = "{revision}"' in cards[0][0]
    untrained = stock.logprobs(stock.load(tiny_model))
    for name, loaded, trained in zip(cases, stock.follow_in_a_new_process(cards), live, strict=True):
        assert stock.gap(loaded["logprobs"], trained.logprobs) < 1e-4, name
        assert stock.gap(loaded["logprobs"], untrained) > 0.1, name
        assert loaded["prompt"].startswith("[user] hello") == (name == "template")


@pytest.mark.parametrize("lora", [True, False])
def test_no_local_path_secret_or_optimiser_state_is_sent(cli, write, hub, tiny_model, tmp_path, lora):
    write(
        "talk.py",
        """
        from grpoctl import Env, Message, Step, Task

        class Talk(Env):
            def __init__(self, folder, api_key, note):
                self.key = api_key
            def tasks(self, split):
                return [Task(f"{split}{n}", {"n": n}, source=f"{__file__}:{n}") for n in range(2)]
            def reset(self, task):
                self.broken = task.id == "test0"
                return [Message("user", "Go")]
            def step(self, reply):
                if self.broken:
                    raise OSError(f"cannot read {__file__}")
                seen = Message("user", f"{__file__} /testbed/a.py {self.key}")
                self.turns = getattr(self, "turns", 0) + 1
                return Step([seen], sum(map(str.islower, reply.content)), done=self.turns > 1)
        """,
    )
    write("mine.py", "def score(completion):\n    return len(completion)\n")
    options = ["--env", "talk.py:Talk", "--reward", "mine.py:score@0.5", "--model", tiny_model, "--steps", 1]
    options += ["--env-arg", f"folder={tmp_path}/my data", "--env-arg", "api_key=sesame-open"]
    options += ["--env-arg", f'note={{"run": "cat {tmp_path}/a.txt", "at": "https://me:sesame@127.0.0.1/"}}']
    options += ["--chat-template", write("own.jinja", TEMPLATE), "--set", f"sandbox.arguments=-v{tmp_path}:/x"]
    options += ["--adapter", stock.make_adapter(tiny_model, tmp_path / "start")] if lora else []
    cli("train", *options, "--max-new-tokens", 3, "--groups-per-step", 1, "--set", f"lora.enabled={lora}")
    assert str(tmp_path) in cli.json("sql", "SELECT error FROM episodes WHERE error NOTNULL")[0]["error"]
    cli("push", "--hub", "--episodes")
    sent = [body for _, body in hub.requests] + [file for repo in hub.repos.values() for file in repo.files.values()]
    for private in (
        tmp_path.parent,
        tmp_path.name,
        Path(grpoctl.__file__).parent,
        TOKEN,
        "sesame",
        "exp_avg",
        "Traceb",
    ):
        assert not any(str(private).encode() in content for content in sent), private
    assert b"/testbed/a.py" in hub.repos["dataset", "tester/llama-Talk-run1-episodes"].files["train.jsonl"]
    assert b"mine.py:score@0.5" in hub.repos["model", "tester/llama-Talk-run1"].files["README.md"]


def test_episodes_go_to_a_private_data_set_by_split(cli, train, hub):
    train("--holdout", 0.05)
    cli("push", "--hub", "--episodes")
    data = hub.repos["dataset", f"{REPO}-episodes"]
    assert data.private
    for split in ("train", "val", "test"):
        rows = map(json.loads, data.files[f"{split}.jsonl"].splitlines())
        stored = cli.json("sql", f"SELECT * FROM episodes WHERE split = '{split}'")
        assert {(r["step"], r["task_id"], r["sample"]): (r["reward"], r["messages"]) for r in rows} == {
            (r["step"], r["task_id"], r["sample"]): (r["reward"], json.loads(r["messages"])) for r in stored
        }
    assert [push["repo_type"] for push in cli.json("show", "run1")["pushes"]] == ["model", "dataset"]


def test_a_fault_fails_the_push_with_no_record_and_the_next_push_succeeds(cli, train, hub):
    train()
    faults = [(route, 401) for route in ("whoami", "create", "batch", "commit")]
    faults += [(route, 500) for route in ("whoami", "info", "create", "preupload", "upload", "commit")]
    for route, fault in [*faults, ("upload", "drop"), ("commit", "drop")]:
        hub.faults, hub.repos, hub.objects = {route: repeat(fault)}, {}, {}
        failed = cli("push", "--hub", status=2 if fault == 401 else 1)
        assert "Traceback" not in failed.output and (fault == "drop" or str(fault) in failed.stderr), (route, fault)
        assert all(set(repo.files) == {".gitattributes"} for repo in hub.repos.values())
    assert cli.json("show", "run1")["pushes"] == []
    hub.faults, hub.objects = {"upload": iter(["drop", 500])}, {}
    assert cli.json("push", "--hub")["commit"] == hub.repos["model", REPO].head
    assert next(hub.faults["upload"], None) is None


def test_only_the_run_that_filled_a_repository_writes_to_it_unasked(cli, train, hub, monkeypatch, tmp_path):
    train(checkpoint__save_steps=1)
    cli("push", "run1@1", "--hub")
    cli("push", "run1@2", "--hub")
    repo = hub.repos["model", REPO]
    repo.commit(repo.files | {"LICENSE": b"MIT"})
    head = repo.head
    monkeypatch.setenv("GRPOCTL_HOME", str(tmp_path / "another"))
    train(lora__enabled=False)
    assert "--force" in cli("push", "--hub", status=2).stderr
    assert repo.head == head
    cli("push", "--hub", "--force")
    assert {"model.safetensors", "LICENSE"} <= set(repo.files)
    assert not {"adapter_config.json", "adapter_model.safetensors"} & set(repo.files)


def test_a_commit_made_during_the_upload_is_not_overwritten(cli, train, hub):
    train()
    repo = hub.add(REPO, {})
    hub.faults = {"batch": (repo.commit({"README.md": b"Theirs"}) for _ in range(1))}
    cli("push", "--hub", status=1)
    assert repo.files == {"README.md": b"Theirs"}


def test_nothing_becomes_public_unasked_and_a_space_keeps_its_own_files(cli, train, hub):
    train()
    space = hub.add("tester/demo", {"README.md": b"sdk: gradio", "config.json": b"{}"}, "space", private=False)
    assert "--public" in cli("push", "--hub", "--space", "demo", status=2).stderr
    cli("push", "--hub", "--space", "demo", "--public")
    assert (space.files["README.md"], space.files["config.json"]) == (b"sdk: gradio", b"{}")
    assert "llama-prompts-run1/adapter_model.safetensors" in space.files
    cli("push", "--hub", "--repo", "team/open", "--public")
    assert not hub.repos["model", "team/open"].private


def test_a_dry_run_lists_the_files_and_only_reads(cli, train, hub, monkeypatch):
    train()
    planned = cli.json("push", "--hub", "--dry-run")
    assert {route for route, _ in hub.requests} == {"whoami", "info"}
    assert cli.json("show", "run1")["pushes"] == []
    cli("push", "--hub")
    sizes = {name: len(content) for name, content in hub.repos["model", planned["repo"]].files.items()}
    assert planned["files"] == {name: size for name, size in sizes.items() if name != ".gitattributes"}
    monkeypatch.delenv("HF_TOKEN")
    assert "USER/llama-prompts-run1" in cli("push", "--hub", "--dry-run").stdout


def test_bad_usage_is_refused_with_the_cure(cli, train, letters, hub, tiny_model):
    cli("collect", *letters, "--seeds", "0:1")
    assert "No training run" in cli("push", "--hub", status=2).stderr
    train()
    for options, cure in [
        ([], "--hub"),
        (["run1", "--hub"], "trained no weights"),
        ([stock.make_adapter(tiny_model, "theirs"), "--hub"], "hf upload"),
        (["--hub", "--repo", "a b"], "OWNER/NAME"),
        (["--hub", "--repo", "a/b/c"], "--space"),
        (["--hub", "--space", "a/b/.."], "FOLDER"),
        (["--hub", "--repo", "a/b", "--space", "a/b"], "one of them"),
    ]:
        assert cure in cli("push", *options, status=2).stderr
    assert not hub.repos


def test_train_push_checks_the_login_and_the_repository_before_training(cli, train, hub, monkeypatch):
    hub.add("tester/taken", {"README.md": b"Theirs"})
    assert "did not push" in train("--push", "--repo", "taken", status=2)["error"]
    assert "Add --push" in train("--repo", "free", status=2)["error"]
    for token in ("", "hf_wrong", READ_TOKEN):
        monkeypatch.setenv("HF_TOKEN", token)
        assert "hf auth login" in train("--push", status=2)["error"]
    assert cli.json("runs") == []


def test_train_push_pushes_at_the_end_and_keeps_the_run_if_that_fails(cli, train, hub):
    assert train("--push", "--repo", "mine")["push"]["commit"] == hub.repos["model", "tester/mine"].head
    hub.faults = {"commit": repeat(500)}
    assert "grpoctl push run2 --hub" in train("--push", status=1)["error"]
    assert cli.json("show", "run2")["status"] == "done"


def test_a_hub_id_is_a_starting_adapter_pinned_to_its_commit(cli, train, live, hub):
    train()
    commits = [cli.json("push", "run1", "--repo", "mine", "--hub")["commit"]]
    train("--adapter", "tester/mine", "--seed", 1)
    assert stock.gap(live[1].reference, live[0].logprobs) < 1e-5
    commits.append(cli.json("push", "run2", "--repo", "mine", "--hub", "--force")["commit"])
    cli("resume", "run2", "--steps", 3)
    assert stock.gap(live[2].reference, live[0].logprobs) < 1e-5
    assert cli.json("show", "run2")["settings"]["model"]["adapter"] == f"tester/mine@{commits[0]}"
    assert "the Hub did not give it" in train("--adapter", "tester/mien", status=2)["error"]

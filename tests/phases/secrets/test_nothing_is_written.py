"""Made-up secrets are planted by every route, and then sought in every byte that was written, sent or said."""

import base64
import json
import shutil
import socket
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from chat_server import KEY
from hub_server import TOKEN

import grpoctl

ROUTES = "literal access dsn nested variable shell config reward rewardvariable body judge base source sandbox vllm"
PLANTED = {route: f"{route[::-1]}Q7plant3d{len(route)}" for route in ROUTES.split()}
SHOP = """
    import os
    from grpoctl import Env, Message, Step, Task

    class Shop(Env):
        def __init__(self, **given):
            assert "env:" not in str(given) and "<secret" not in str(given)
            self.given = given

        def tasks(self, split):
            return [Task(f"{split}{n}", {"n": n, "auth": self.given["api_key"]}) for n in range(2)]

        def reset(self, task):
            self.task = task
            return [Message("user", f"Buy {task.id} with {self.given['api_key']}")]

        def step(self, reply):
            if self.task.id == "test0":
                raise OSError(f"No entry for {self.given} at {os.environ['OPENAI_BASE_URL']}")
            return Step([Message("user", str(self.given))], done=True, info=self.given)

        def expert(self):
            return "Done."

    def score(completion, n, api_key, service, **_):
        if n and len(completion) % 2:
            raise ValueError(f"{api_key!r} and {service} were refused, and so was Bearer " + open("../key").read())
        return sum(map(str.islower, completion)) + len(set(completion)) / 10
"""


def leaks(folder, *more):
    files = {str(path): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    secrets = [*PLANTED.values(), KEY, TOKEN, base64.b64encode(f"me:{PLANTED['base']}".encode()).decode()]
    return [(name, s) for name, data in [*files.items(), *enumerate(more)] for s in secrets if s.encode() in data]


@pytest.fixture
def work(write, tmp_path, monkeypatch):
    """The folder in which all is written. What the user keeps lies above it."""
    write("shop.py", SHOP)
    write("key", PLANTED["source"])
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setenv("GRPOCTL_HOME", str(work / "home"))
    return work


def test_no_byte_that_is_written_holds_a_secret(cli, work, server, hub, tiny_model, monkeypatch, forget):
    import wandb

    def judge(body):
        attempts = json.loads(body["messages"][1]["content"])["attempts"]
        return json.dumps({"scores": [{"id": a["id"], "explanation": str(body), "score": 0.5} for a in attempts]})

    server.answer, server.faults, said = judge, [500], []
    loopback = {"127.0.0.1": (socket.AF_INET, socket.SOCK_STREAM, 0, "")}  # The Hub's fixture knows no other port.
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, port, *_, **__: [(*loopback[host], (host, port))])
    variables = {
        **{"SHOP": PLANTED["variable"], "GRADER": PLANTED["rewardvariable"], "OTHER_API_KEY": PLANTED["shell"]},
        **{"OPENAI_BASE_URL": server.url.replace("//", f"//me:{PLANTED['base']}@"), "WANDB_MODE": "offline"},
        **{f"WANDB_{folder}_DIR": str(work / "wandb") for folder in ("CACHE", "CONFIG", "DATA")},
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    Path("../my.toml").write_text(f'[env.args]\nclient_secret = "{PLANTED["config"]}"\nshop = "env:SHOP"')
    train = """train --env ../shop.py:Shop --config ../my.toml --reward ../shop.py:score --judge wise
        --env-arg api_key={literal} --env-arg access_key_id={access} --env-arg db=pg://me:{dsn}@db/shop
        --env-arg headers={{"X-Api-Key":"{nested}"}} --env-arg note={shell} --env-arg max_tokens=512
        --reward-arg score.api_key={reward} --reward-arg score.service=env:GRADER
        --set judge.extra_body={{"api_key":"{judge}"}}
        --set sandbox.arguments=-e,DB_PASSWORD={sandbox} --set sampler.arguments=--api-key,{vllm}
        --set run.report_to=wandb,tensorboard --set judge.combine=add --set rollout.retries=0 --set api.retries=0
        --steps 1 --groups-per-step 2 --num-generations 4 --max-new-tokens 4""".format(**PLANTED).split()
    monkeypatch.setattr(sys, "argv", ["grpoctl", *train])
    try:
        said.append(cli(*train, "--model", tiny_model, "--set", f"judge.base_url={server.url}").output)
    finally:
        wandb.teardown()
    assert "A secret stands in an episode's messages" in said[0]
    assert server.requests[0]["api_key"] == PLANTED["judge"]
    # The server refuses the URL's password, and quotes it back as Basic authentication.
    body = json.dumps({"user": {"token": PLANTED["body"]}})
    said.append(cli("collect", "--policy", "openai:big", "--set", f"api.extra_body={body}", status=2).output)
    assert server.requests[-1]["user"] == {"token": PLANTED["body"]} and "for Basic <secret removed>" in said[-1]
    said.append(cli("eval", "run1", "--split", "val").output)
    said.append(cli("rescore", "run1").output)
    said.append(cli("check", "--model", tiny_model, "--tasks", 2, "--json", status=1).output)
    errors = " ".join(row["error"] for row in cli.json("sql", "SELECT error FROM episodes WHERE error NOTNULL"))
    assert all(
        part in errors for part in ("No entry for {", "'max_tokens': 512", "Bearer <secret removed>", "no verdict")
    )

    forget()
    for name in variables:
        monkeypatch.delenv(name)
    said.append(cli("show", "run1", "--episodes", 99, "--tokens", "--json").output)
    cli("report", "run1", "--out", "a.html", "--summary-out", "a.json", "--episodes-out", "a.jsonl")
    cli("export", "run1", "--out", "exported")
    cli("push", "run1", "--hub", "--episodes")
    sent = [body for _, body in hub.requests] + [file for repo in hub.repos.values() for file in repo.files.values()]
    assert list(work.glob("home/runs/run1/wandb/*/*.wandb"))
    assert leaks(work, *sent, *(text.encode() for text in said)) == []
    published = json.loads(Path("exported/grpoctl.json").read_text())["settings"]
    assert [key for key, value in published.items() if ".args." in key and value != "<hidden>"] == [
        "env.args.max_tokens"
    ]


def test_our_own_servers_log_is_scrubbed(cli, work, letters, tmp_path):
    (program := tmp_path / "vllm").write_text('#!/bin/sh\necho "ValueError: $*"\n')
    program.chmod(0o755)
    options = ["--set", f"sampler.command={program}", "--set", f"sampler.arguments=--api-key,{PLANTED['vllm']}"]
    failed = cli("collect", *letters, "--sampler", "vllm", *options, status=1)
    assert (
        "--api-key <secret removed>" in failed.output
        and "--api-key <secret removed>" in Path("home/runs/run1/vllm.log").read_text()
    )
    assert leaks(work) == []


def test_a_home_of_the_first_release_resumes_with_its_secret_and_does_not_pass_it_on(cli, monkeypatch, forget, hub):
    secret = PLANTED["literal"]
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[2] / "homes/0.1.0", "copy"))
    monkeypatch.setenv("GRPOCTL_HOME", "home")
    with closing(sqlite3.connect("home/registry.db")) as db, db:  # As that release stored them.
        added = "'$.sandbox.arguments', json_array('-e', 'TOKEN=' || :s)"
        db.execute(f"UPDATE run_records SET settings = json_set(settings, {added}), error = :s", {"s": secret})
        db.execute(
            """UPDATE episode_records SET error = 'Refused: ' || :s, info = json_object('a', :s),
            messages = json_set(messages, '$[0].content', :s) WHERE run = 'trained'""",
            {"s": secret},
        )
    for steps in (2, 3):
        forget()
        assert cli.json("resume", "stopped", "--steps", steps)["steps"] == steps
    forget()
    said = [cli("show", "trained", "--episodes", 9, "--tokens", "--json").output, cli("eval", "trained").output]
    assert "export GRPOCTL_SANDBOX_ARGUMENTS_TOKEN=" in said[1]
    cli("rescore", "trained", "--name", "again")
    Path("out").mkdir()
    cli("report", "trained", "--out", "out/a.html", "--summary-out", "out/a.json", "--episodes-out", "out/a.csv")
    cli("export", "trained", "--out", "out/exported")
    cli("push", "trained", "--hub", "--episodes")
    new = "NOT IN ('played', 'stopped', 'trained', 'warm')"
    tables = {"run_records": "name", "episode_records": "run"}
    said += [str(grpoctl.sql(f"SELECT * FROM {table} WHERE {column} {new}")) for table, column in tables.items()]
    assert leaks(Path("out"), *(body for _, body in hub.requests), *(text.encode() for text in said)) == []

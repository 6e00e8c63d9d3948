import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import grpoctl
from grpoctl.core.layers import build
from grpoctl.inputs.config import read_config

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_reference_pages_are_current():
    for name, render in runpy.run_path(str(ROOT / "docs/make_reference.py"))["PAGES"].items():
        assert (ROOT / "docs" / name).read_text() == render(), "Run: python docs/make_reference.py"


@pytest.mark.parametrize("page", ["README.md", "docs/quick-start.md"])
def test_the_commands_on_the_first_pages_run(cli, write, tiny_model, hub, page):
    """A project's config swaps in a tiny model. `make` is what runs this test."""
    sizes = "rollout.max_new_tokens = 6\ntrain.steps = 2\ntrain.groups_per_step = 1\n"
    write("grpoctl.toml", f'model.name = "{tiny_model}"\n{sizes}')
    write("my.py", blocks(page, "python")[0])
    write("my.jsonl", "".join(f'{{"prompt": "Name fruit {n}. Use capitals."}}\n' for n in range(40)))
    Path("examples").symlink_to(ROOT / "examples")
    script = "".join(blocks(page, "sh")).replace("\\\n", "").replace("--steps 8", "--steps 1 --set data.holdout=0.01")
    script = re.sub(r"--model \S+", "", script)
    commands = [line for line in script.splitlines() if not line.startswith("make ")]
    assert len(commands) > 5
    for command in commands:
        program, *arguments = shlex.split(command, comments=True)
        if arguments[0] == "serve":  # It would block.
            with grpoctl.serving(port=0) as served:
                assert httpx.get(f"{served['base_url']}/models", trust_env=False).json()["data"]
        elif program == "grpoctl":
            cli(*arguments)
        else:
            subprocess.run(command.replace("python", sys.executable, 1), shell=True, check=True)


def test_the_config_for_trls_users_is_sound(write):
    assert build(read_config(write("a.toml", blocks("docs/from-trl.md", "toml")[0]))).grpo.beta == 0.04


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = {page: re.findall(r"\]\((?!http)([^)#]+)", page.read_text()) for page in pages}
    assert [(page.name, link) for page in pages for link in links[page] if not (page.parent / link).exists()] == []
    assert {ROOT / link for link in links[pages[0]]} >= set(pages[1:])


def test_the_example_environment_passes_its_check(cli, write, tiny_model):
    write("guess.py", blocks("docs/environments.md", "python")[0])
    assert cli.json("check", "--env", "guess.py:Guess", "--env-arg", "size=4", "--model", tiny_model)["passed"]


def test_the_python_pages_script_runs(write, tiny_model):
    write("grpoctl.toml", f'model.name = "{tiny_model}"\ntrain.groups_per_step = 1')
    runpy.run_path(write("my.py", blocks("docs/python.md", "python")[0]), run_name="__main__")
    assert grpoctl.show("mine")["result"]["steps"] == 3

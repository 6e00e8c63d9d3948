"""What the manual names must exist. `phases/test_guides.py` runs its commands."""

import re
import runpy
import shlex

import pytest
import typer
from pages import PAGES, ROOT, WRITTEN, blocks, commands, prose

from grpoctl.cli import app
from grpoctl.core.layers import FIELDS, flatten

COMMANDS = typer.main.get_command(app).commands
FLAGS = {name: {flag for p in c.params for flag in p.opts + p.secondary_opts} for name, c in COMMANDS.items()}
OTHER_FLAGS = {"--help", "--disable-usage-stats"}  # Click's and Ray's, then SGLang's.
OTHER_FLAGS |= {"--enable-lora", "--max-lora-rank", "--lora-target-modules", "--enable-deterministic-inference"}


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each link's path from the root, and its anchor."""
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield str(((ROOT / page).parent / path).resolve().relative_to(ROOT)) if path else page, anchor


def leads_somewhere(path, anchor):
    return (ROOT / path).exists() and (not anchor or anchor in anchors(path))


def test_the_reference_pages_are_current():
    for name, render in runpy.run_path(str(ROOT / "docs/make_reference.py"))["PAGES"].items():
        assert (ROOT / "docs/reference" / name).read_text() == render(), "Run: python docs/make_reference.py"


def test_links_lead_to_a_file_and_a_heading():
    assert [(page, *link) for page in PAGES for link in links(page) if not leads_somewhere(*link)] == []


def test_the_readme_and_the_list_of_environments_link_to_every_page():
    linked = {path for index in ("README.md", "docs/environments/README.md") for path, _ in links(index)}
    assert set(PAGES[1:]) - linked == set()


def test_the_pages_that_the_source_cites_exist():
    folders = ("grpoctl", "envs", "rewards", "templates", "examples", "benchmarks", "tests")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix in (".py", ".toml")]
    cited = {found for file in files for found in re.findall(r"\b(docs/[\w/-]+\.md)#?([\w-]*)", file.read_text())}
    assert cited and [found for found in cited if not leads_somewhere(*found)] == []


@pytest.mark.parametrize("page", WRITTEN)
def test_the_options_settings_and_files_that_a_page_names_exist(page):
    spans = [span for span in re.findall(r"`([^`]+)`", prose(page)) if not span.startswith(("pip ", "pytest "))]
    files = {path for span in spans for path in re.findall(r"^[\w/]+/\w+\.py\b", span)}
    assert [path for path in files if not any((ROOT / top / path).exists() for top in (".", "grpoctl"))] == []

    ours = " ".join(span for span in spans if not re.match(r"[\w/]+\.py ", span))
    assert set(re.findall(r"(?<![\w-])--[\w-]+", ours)).difference(*FLAGS.values(), OTHER_FLAGS) == set()
    sections = "|".join({key.partition(".")[0] for key in FIELDS})
    assert set(re.findall(rf"(?<![\w./])(?:{sections})\.(?!py\b|jsonl?\b|png\b)\w+", ours)) - set(FIELDS) == set()


@pytest.mark.parametrize("page", WRITTEN)
def test_even_a_command_that_no_test_runs_has_real_options_and_settings(page):
    for command in (line for block in blocks(page, "sh") for line in commands(block)):
        if "grpoctl" in (words := shlex.split(command, comments=True)):
            name, *arguments = words[words.index("grpoctl") + 1 :]
            assert {word for word in arguments if word.startswith("--")} <= FLAGS[name], command
            flatten(dict.fromkeys(re.findall(r"--set '?([\w.]+)=", command)))

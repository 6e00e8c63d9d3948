import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_settings_page_is_current():
    render = runpy.run_path(str(ROOT / "docs/make_settings.py"))["render"]
    assert (ROOT / "docs/settings.md").read_text() == render(), "Run: python docs/make_settings.py"


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = {page: re.findall(r"\]\((?!http)([^)#]+)", page.read_text()) for page in pages}
    assert [(page.name, link) for page in pages for link in links[page] if not (page.parent / link).exists()] == []
    assert {ROOT / link for link in links[pages[0]]} >= set(pages[1:])


def test_the_example_environment_passes_its_check(cli, write, tiny_model):
    write("guess.py", re.search(r"```python\n(.*?)```", (ROOT / "docs/environments.md").read_text(), re.DOTALL)[1])
    assert cli.json("check", "--env", "guess.py:Guess", "--env-arg", "size=4", "--model", tiny_model)["passed"]

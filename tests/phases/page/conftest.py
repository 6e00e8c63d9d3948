"""The page in headless Chromium, live and as a report."""

import json
import shutil
from contextlib import ExitStack, chdir
from pathlib import Path

import forked_launcher
import pytest
from stored_runs import episode, live_run, store_run

import grpoctl
from grpoctl import Task
from grpoctl.api.watching import showing

CHROMIUMS = ["chromium-headless-shell", "chromium", "chromium-browser"]
FLAGS = ["gpu", "quic", "background-networking", "component-update", "sync"]
DRAWN = ("plots.reward_curve", "plots.training_panels", "result_plots.comparison", "result_plots.overview")
SCREENS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 375, "height": 700}}
LONG_NAME = "a_name_that_goes_on_for_as_long_as_a_name_may_without_any_break0"
SETTLED = """() => !document.querySelector('[aria-busy]')
    && document.querySelector('main').childElementCount
    && [...document.querySelectorAll('.plot')].every((plot) => plot.on)"""


@pytest.fixture(scope="package", autouse=True)
def no_pictures():
    with pytest.MonkeyPatch.context() as patch:
        for plot in DRAWN:
            patch.setattr(f"grpoctl.reporting.{plot}", lambda *_, **__: b"a picture")
        yield


@pytest.fixture(scope="package")
def trained_home(tmp_path_factory, tiny_model, fork_server, no_pictures):
    """A home with a real training run, `run1`; and stored runs, of which one has names that fit no screen."""
    folder = tmp_path_factory.mktemp("page")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRPOCTL_HOME", str(folder / "home"))
        patch.setattr("grpoctl.rollout.grading.process.Launcher._launch", forked_launcher.launch)
        Path("letters.jsonl").write_text("".join(json.dumps({"prompt": f"Say {n}."}) + "\n" for n in range(60)))
        Path("letters.py").write_text(
            "def score(completion): return sum('a' <= c <= 'z' for c in completion) / 8\n"
            "def teacher(messages): return 'abcdefgh'\n"
        )
        task = {"data": "letters.jsonl", "reward": "letters.py:score", "teacher": "letters.py:teacher"}
        grpoctl.train(model=tiny_model, **task, max_new_tokens=6, steps=3, num_generations=4)
        store_run("before", _sliced(0.25))
        wide = {"settings": {"rollout.system": LONG_NAME * 3}, "env": LONG_NAME * 2, "model": LONG_NAME * 2}
        with live_run(LONG_NAME, _sliced(0.75, LONG_NAME * 3), parent="run1", parent_step=3, **wide):
            pass
    return folder / "home"


def _sliced(reward, reply="A reply."):
    tasks = [Task(f"{LONG_NAME}{n}", scenario=LONG_NAME + "ab"[n % 2], difficulty=n % 3) for n in range(6)]
    return [episode(task, reward, reply, group=n, parts={LONG_NAME: 1}) for n, task in enumerate(tasks)]


@pytest.fixture
def trained(trained_home, home, monkeypatch):
    monkeypatch.setenv("GRPOCTL_HOME", str(trained_home))


@pytest.fixture(scope="package")
def browser():
    """One profile for all, whose cache keeps the compiled chart library."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := next(filter(None, map(shutil.which, CHROMIUMS)), None)):
        pytest.skip("chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=chromium, args=[f"--disable-{flag}" for flag in FLAGS])
        profile = launched.new_context()
        profile.set_default_timeout(60_000)
        yield profile


@pytest.fixture(scope="package")
def url():
    """One server for all, since it looks up the home for each request."""
    with showing(0) as shown:
        yield shown["url"] + "/"


class Viewer:
    """A browser's page. Each action waits until all that it set off has been drawn."""

    def __init__(self, page, base):
        self.page, self.base = page, base

    def open(self, address):
        self.page.goto(f"{self.base}#/{address}")
        return self.settle()

    def settle(self):
        self.page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        self.page.wait_for_function(SETTLED, polling=50)
        return self

    def click(self, selector):
        self.page.click(selector)
        return self.settle()

    def set(self, **fields):
        for name, value in fields.items():
            field, before = self.page.locator(f"[name={name}]"), self.address
            (field.select_option if field.evaluate("(field) => field.options") else field.fill)(str(value))
            self.page.wait_for_function("(before) => location.hash.slice(2) !== before", arg=before, polling=50)
        return self.settle()

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def rows(self, table):
        script = "(rows) => rows.map((row) => [...row.cells].map((cell) => cell.innerText))"
        return {name: cells for name, *cells in self.page.locator(f"{table} tbody tr").evaluate_all(script)}

    def traces(self, title):
        plot = self.page.get_by_role("img", name=title, exact=True)
        return plot.evaluate("(plot) => plot.data.map(({x, y, meta}) => ({x, y, ...meta}))")

    @property
    def address(self):
        return self.page.evaluate("location.hash.slice(2)")


@pytest.fixture
def view(browser, url, home):
    """Opens the live page, or a report of some runs. It may ask for nothing else, and raise no error or dialog."""
    events = []

    def view(*runs, screen="desktop", **options):
        base = Path(grpoctl.report(*runs, out="r.html", **options)["files"]["report"]).as_uri() if runs else url
        page = pages.enter_context(browser.new_page())
        page.set_viewport_size(SCREENS[screen])
        for event in ("pageerror", "dialog"):
            page.on(event, lambda happened: events.append(happened))
        page.on("console", lambda said: "status of 4" in said.text or events.append(said.text))
        page.on("request", lambda request: request.url.startswith((base, "data:")) or events.append(request))
        return Viewer(page, base)

    with ExitStack() as pages:
        yield view
    assert events == []


@pytest.fixture(params=["live", "report"])
def either(request, view):
    """Opens the live page, and in a second test the report of the runs that are named."""
    return lambda *runs, **options: view(*runs, **options) if request.param == "report" else view()

"""The report, clicked through in headless Chromium."""

import shutil
from pathlib import Path

import pytest
from stored_runs import episode, store_run

import grpoctl
from grpoctl import Message

FLAGS = ["gpu", "quic", "background-networking", "component-update", "sync"]
HOSTILE = '=1+1 </script><script>document.title="ran"</script><img src=x onerror="alert(1)"><!-- [red]{{ 1 }}\x1b[2J'
SHOWN = HOSTILE.replace("\x1b", "\\x1b")
PATCH = "git apply <<END\n--- a/f.py\n+++ b/f.py\n@@ -1,2 +1,2 @@\n def f():\n-    pass\n+    return 1\nEND"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=[f"--disable-{flag}" for flag in FLAGS])


@pytest.fixture
def open_report(browser, home):
    """The page may ask for nothing but itself, and may raise no error and no dialog."""
    page, events = browser.new_page(offline=True), []
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda happened: events.append(happened))
    page.on("request", lambda request: request.url.endswith(".html") or events.append(request))

    def open_report(*runs):
        page.goto(Path(grpoctl.report(*runs)["files"]["report"]).as_uri())
        return page

    yield open_report
    page.close()
    assert events == []


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def test_a_training_run_can_be_clicked_through(cli, letters, write, real_plots, open_report):
    teacher = write("teacher.py", "def play(messages):\n    return 'abcdefgh'\n") + ":play"
    result = cli.json("train", *letters, "--steps", 2, "--num-generations", 4, "--teacher", teacher)
    page = open_report("run1")
    assert texts(page, ".verdict") == [result["difference"]["verdict"]]
    assert "run1: cut-off episodes" in texts(page, ".finding h3")
    assert page.evaluate("[...document.images].map((image) => image.naturalWidth > 500)") == [True] * 3

    page.click("nav >> text=Transcripts")
    page.select_option("[name=split]", "train")
    page.select_option("[name=step]", "2")
    assert page.locator("#groups button").count() == 4
    page.locator("#groups button").last.click()
    task = page.text_content("#group h3")
    stored = cli.json("sql", f"SELECT reward FROM episodes WHERE (step, task_id) = (2, '{task}') ORDER BY reward DESC")
    assert texts(page, ".reward") == [f"reward {row['reward']:g}" for row in stored]
    assert sum(float(text.split()[1]) for text in texts(page, ".advantage")) == pytest.approx(0, abs=0.03)
    assert texts(page, ".member:has(.teacher) .assistant pre") == ["abcdefgh"]
    first, second = (page.locator(".member").nth(place).bounding_box() for place in (0, 1))
    assert first["y"] == second["y"] and first["x"] < second["x"]

    page.check("#tokens")
    assert page.locator("mark.trained").count() == 3
    assert all("Say" in text for text in texts(page, ".tokens pre > span:first-child"))
    page.select_option("[name=split]", "test")
    page.select_option("[name=step]", "0")
    assert (page.locator("mark").count(), page.locator("mark.trained").count()) == (1, 0)


def test_two_runs_show_their_changed_tasks_settings_lineage_and_patches(open_report):
    store_run("a", [episode(0, 0.0), episode(1, 1.0), episode(2, 0.5)])
    failed = episode(2, None, outcome="error", error="The grader is down.")
    store_run("b", [episode(0, 0.9, PATCH), episode(1, 0.0), failed], settings={"lora.r": 4}, parent="a", parent_step=3)
    page = open_report("a", "b")
    assert (texts(page, ".gained button"), texts(page, ".lost button")) == (["task0"], ["task1"])
    assert page.locator("#different tr").last.inner_text().split() == ["lora.r", "16", "4"]
    assert texts(page, ".lineage:last-child strong") == ["a", "b"] and "from a@3" in page.inner_text("#lineage")

    page.click(".gained button")
    assert page.text_content("#count") == "2 of 6 groups"
    page.click("#groups button:has-text('b ·')")
    assert (texts(page, ".removed"), texts(page, ".added")) == (["-    pass"], ["+    return 1"])

    page.click("button:text-is('Clear')")
    page.select_option("[name=order]", "worst first")
    assert texts(page, "#groups b") == ["0", "0", "0.5", "0.9", "1", "none"]
    page.select_option("[name=kind]", "an error")
    assert (texts(page, "#groups .task"), texts(page, ".note pre")) == (["task2"], ["The grader is down."])
    page.fill("[name=search]", "GRADER")
    assert page.text_content("#count") == "1 of 6 groups"
    page.select_option("[name=run]", "a")
    assert (page.text_content("#count"), texts(page, ".member")) == ("0 of 6 groups", [])


def test_whatever_a_model_or_an_environment_wrote_stays_text(open_report):
    messages = (Message("user", HOSTILE), Message(HOSTILE[:30], HOSTILE))
    wrote = {"messages": messages, "parts": {HOSTILE[:70]: 1}, "info": {"tampering": [HOSTILE]}}
    store_run("a", [episode(0, 0.0, **wrote)], error=HOSTILE, model=HOSTILE, settings={"judge.rubric": HOSTILE})
    store_run("b", [episode(0, 1.0, **wrote)])
    page = open_report("a", "b")
    assert texts(page, "#group pre") == [SHOWN] * 3
    for part in ("header .problem", "#diagnosis", ".gained", "#different", "#lineage"):
        assert SHOWN in page.text_content(part)
    assert page.title() == "a, b · grpoctl report"
    assert (page.locator("script").count(), page.locator("img:not(figure img)").count()) == (2, 0)

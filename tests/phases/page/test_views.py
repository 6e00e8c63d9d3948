"""What the live page and the report both show."""

import difflib
import random

import PIL.Image
import pytest
from stored_runs import episode, live_run, store_run

import grpoctl
from grpoctl import Message, Task
from grpoctl.registry.files import storing

HOSTILE = '=1+1 </script><script>document.title="ran"</script><img src=x onerror="alert(1)"><!-- [red]{{ 1 }}\x1b[2J'
SHOWN = HOSTILE.replace("\x1b", "\\x1b")
LOOKS = """() => ({
    width: document.documentElement.scrollWidth,
    spilling: [...document.querySelectorAll(".scroll:has(.settings), .card, .member, .run")]
        .filter((box) => box.scrollWidth > box.clientWidth).length,
    problems: document.querySelectorAll(".problem, .notice").length,
    paper: [...document.querySelectorAll(".chart, .member, .scroll, .runs")]
        .map((box) => getComputedStyle(box).backgroundColor),
    plots: [...document.querySelectorAll(".main-svg")].map((plot) => getComputedStyle(plot).backgroundColor),
})"""


@pytest.mark.parametrize("screen", ["desktop", "phone"])
def test_every_view_fits_the_screen_in_light_and_dark(trained, view, screen):
    _, before, long = (run["name"] for run in grpoctl.runs())
    (task,) = grpoctl.sql("SELECT task_id FROM episodes WHERE run = 'run1' AND split = 'val' LIMIT 1")
    views = ["", "/episodes", "/tasks", "/settings"]
    addresses = ["", *(f"runs/{runs}{tab}" for runs in ("run1", f"{before},{long}") for tab in views)]
    addresses += [f"runs/run1/task?task={task['task_id']}"]
    viewer = view(screen=screen)
    for scheme, paper in {"light": "rgb(255, 255, 255)", "dark": "rgb(25, 29, 39)"}.items():
        viewer.page.emulate_media(color_scheme=scheme)
        for address in addresses:
            looks = viewer.open(address).page.evaluate(LOOKS)
            assert (looks["width"], looks["spilling"], looks["problems"]) == (viewer.page.viewport_size["width"], 0, 0)
            assert set(looks["paper"]) == {paper} and set(looks["plots"]) <= {"rgba(0, 0, 0, 0)"}, address


def test_a_click_on_a_curve_opens_that_steps_groups_and_their_tokens(trained, either):
    shown = grpoctl.show("run1")
    viewer = either("run1").open("runs/run1")
    assert viewer.texts(".verdict") == [shown["result"]["difference"]["verdict"]]
    assert f"checkpoint run1@{shown['result']['checkpoint']}, the best on validation" in viewer.texts(".sides")[0]
    assert "cut-off episodes" in viewer.texts(".finding h3")
    drawn = {line["split"]: list(zip(line["x"], line["y"], strict=True)) for line in viewer.traces("Reward")[1:]}
    assert drawn == {split: shown["metrics"][f"{split}/reward".removeprefix("train/")] for split in drawn} != {}

    point = viewer.page.get_by_role("img", name="Entropy").locator(".point").nth(1)
    point.hover(force=True)
    viewer.page.wait_for_selector(".hovertext")
    point.click(force=True)
    viewer.page.wait_for_selector(".member")
    assert viewer.address == "runs/run1/episodes?step=2&split=train" and len(viewer.texts(".item")) == 4

    (task,) = viewer.click(".item:last-child").texts(".heading h3")
    stored = grpoctl.sql(f"SELECT * FROM episodes WHERE (step, task_id) = (2, '{task}') ORDER BY reward DESC, sample")
    assert viewer.texts(".reward") == [f"reward {row['reward']:g}" for row in stored]
    advantages = [float(text.split()[1].replace("\N{MINUS SIGN}", "-")) for text in viewer.texts(".advantage")]
    assert advantages == pytest.approx([row["advantage"] for row in stored], abs=0.005)
    assert viewer.texts(".member:has(.teacher) .assistant pre") == ["abcdefgh"]

    viewer.click("[name=tokens]")
    pushed = ["up" if row["advantage"] > 0 else "down" for row in stored if not row["teacher"]]
    marks = viewer.page.locator(".member:not(:has(.teacher)) .sampled")
    assert marks.evaluate_all("(marks) => marks.map((mark) => mark.classList[1])") == pushed
    assert all("Say" in text for text in viewer.texts(".tokens pre > span:first-child"))
    assert viewer.set(split="test", step=0).texts(".tokens .role") == ["marked: sampled, but not trained on"]


def test_each_filter_picks_its_episodes_and_says_how_many(either):
    tasks = [Task(name, scenario="odd") for name in ("seed-1", "seed-10", "seed-11")]
    call = Message("assistant", "", {"tool_calls": [{"arguments": "the needle"}]})
    episodes = [
        episode(tasks[0], 1.0, "Die Größe 1", group=0, step=1, success=True),
        episode(tasks[0], 0.0, group=0, step=1, sample=1, success=False, info={"tampering": ["A needle."]}),
        episode(tasks[1], 0.5, group=1, step=1, outcome="max_tokens", info={"tampering": []}),
        episode(tasks[2], None, group=0, step=2, outcome="error", error="The NEEDLE broke."),
        episode(3, None, step=2, split="val", messages=(call,), prompt_messages=0),
        episode(4, 0.25, "--- a/f\n+++ b/f\n@@ -1 +1 @@\n-a\n+b", step=2, split="val", teacher=True),
    ]
    store_run("a", episodes, "train")
    viewer = either("a")
    counts = {
        **{"": 6, "task=seed-1": 2, "step=2": 3, "step=2&split=val": 2, "outcome=error": 1, "outcome=max_tokens": 1},
        **{"low=0.25": 3, "low=0&high=0.25": 2, "text=needle": 3, "text=assistant": 0, "scenario=odd": 4},
        **{"mark=success": 1, "mark=failure": 4, "mark=signal": 2, "mark=unscored": 1, "mark=cut": 1},
        **{"mark=patch": 1, "mark=tampering": 1, "mark=teacher": 1},
    }
    found = {query: viewer.open(f"runs/a/episodes?{query}").texts("#count") for query in counts}
    assert found == {query: [f"{count} of 6 episodes"] for query, count in counts.items()}

    assert viewer.click("text=Clear").set(order="worst").texts(".item b") == ["0.5", "0.5", *["\N{EN DASH}"] * 3]
    assert viewer.set(text="GRÖSSE").texts(".member mark") == ["Größe"] and len(viewer.texts(".member.other")) == 1
    viewer.page.reload()
    assert viewer.settle().page.input_value("[name=text]") == "GRÖSSE" and viewer.texts("#count") == ["1 of 6 episodes"]


def test_two_runs_stand_side_by_side_by_task_by_slice_and_by_setting(either):
    tasks = [Task(f"seed-{n}", scenario=name, difficulty=n) for n, name in ((1, "near"), (10, "far"), (11, "far"))]
    old, new = ([f"{word} {n}\n" for n in range(2000)] for word in ("old", "new"))
    patch = "".join(difflib.unified_diff(old, new, "a/f", "b/f"))

    def played(*results):
        return [episode(tasks[n], reward, reply, group=n) for n, (reward, reply) in enumerate(results)]

    store_run("a", played((0.5, "Before."), (0.50002, "Same."), (0.5, "Same.")))
    store_run("b", played((0.5004, patch), (0.5, "Same."), (0.5, "Same.")), settings={"lora.r": 4}, parent="a")
    viewer = either("a", "b").open("runs/a,b")
    assert viewer.texts(".figure") == ["0.5000", "0.5001"] and viewer.texts(".change b") == ["+0.00013"]
    assert [cell.split()[0] for cell in viewer.rows(".by-scenario")["near"]] == ["0.5000", "0.5004", "+0.00040"]
    assert list(viewer.rows(".by-difficulty")) == ["1", "10", "11"] and viewer.texts(".lineage") == [" · from a"]

    viewer.click("text=3 tasks: 1 gained, 1 lost")
    assert viewer.texts(".item .task") == ["seed-1", "seed-10", "seed-11"]
    left, right = (column.bounding_box() for column in viewer.page.locator(".column").all())
    assert left["y"] == right["y"] and viewer.texts(".column:first-child .assistant pre") == ["Before."]
    assert (viewer.texts(".removed")[0], viewer.texts(".added")[-1]) == ("-old 0", "+new 1999")
    assert viewer.click(".chips >> text=1 lost").texts(".heading h3") == ["seed-10"]
    assert viewer.click("text=Settings").rows(".different") == {"lora.r": ["16", "4"]}


def test_a_mixture_has_results_curves_and_episodes_for_each_source(either):
    rewards = {"sums": (0.0, 1.0), "poems": (1.0, 0.5)}
    mix = {
        "mix": {name: {"weight": weight, "env": {"name": "extract"}} for name, weight in (("sums", 3), ("poems", 1))}
    }
    for side, run in enumerate("ab"):
        tasks = [Task(f"{name}/{n}", source_name=name) for name in rewards for n in range(8)]
        episodes = [episode(task, rewards[task.source_name][side], group=n) for n, task in enumerate(tasks)]
        store_run(run, episodes, settings=mix)
    store_run("c", kind="train", metrics={"reward": [0.5], "source/poems/reward": [0.25]}, settings=mix)
    viewer = either("a", "b", "c").open("runs/a,b,c")
    assert viewer.texts(".verdict") == ["better overall, but worse on poems"]
    assert viewer.texts(".figure") == ["0.250", "0.875"] and viewer.traces("Reward on poems")[0]["y"] == [0.25]
    assert viewer.texts(".of-sources .badge") == ["sums: better", "poems: worse"]
    assert [row[-1].split()[-1] for row in viewer.rows(".by-source").values()] == ["better", "worse"]
    assert viewer.click(".sources >> text=poems").texts(".figure") == ["1.000", "0.500"]
    assert viewer.traces("Reward")[0]["y"] == [0.25]
    assert viewer.click("text=8 tasks: 0 gained, 8 lost").texts(".item .task") == [f"poems/{n}" for n in range(8)]
    own = viewer.open("runs/b/settings").rows(".different")
    assert own == {"mix.sums.weight": ["unset", "3"], "mix.poems.weight": ["unset", "1"]}
    assert viewer.open("runs/b/episodes").set(source="sums").texts("#count") == ["8 of 16 episodes"]


def test_one_task_is_followed_over_training(either):
    rewards = {0: 0.0, 5: 0.5, 10: 1.0}
    episodes = [
        episode(task, r, f"At {step}.", step=step, split="val") for step, r in rewards.items() for task in (1, 10)
    ]
    store_run("a", episodes, "train")
    viewer = either("a").open("runs/a/episodes").click("text=Over training")
    (line,) = viewer.traces("This task's mean reward")
    assert dict(zip(line["x"], line["y"], strict=True)) == rewards
    assert viewer.texts(".column .assistant pre") == ["At 0.", "At 10."]
    assert viewer.set(after="a:5:val:1").texts(".column .assistant pre") == ["At 0.", "At 5."]


def test_an_interrupted_run_is_headed_by_the_checkpoint_that_would_ship(either):
    rewards = {0: 0.0, 10: 1.0, 20: 0.5}
    episodes = [episode(0, reward, step=step, split="val") for step, reward in rewards.items()]
    with live_run("a", episodes, "train", {"val/reward": rewards}) as home:
        for step in (10, 20):
            with storing(home, "a", "checkpoint", f"step-{step}", step) as file:
                file.touch()
    viewer = either("a").open("runs/a")
    assert viewer.texts(".figure") == ["0.000", "1.000"] and viewer.texts(".run-heading .badge") == ["interrupted"]
    assert viewer.texts(".side .policy")[1] == "checkpoint a@10, the best on validation, which export and push ship"


def test_whatever_a_model_or_an_environment_wrote_stays_text(either):
    messages = (Message("user", HOSTILE), Message(HOSTILE, HOSTILE))
    wrote = {"messages": messages, "parts": {HOSTILE: 1}, "info": {"tampering": [HOSTILE]}, "group": 0}
    task, metrics = Task(HOSTILE, scenario=HOSTILE), {f"reward/{HOSTILE}": [1]}
    store_run("a", [episode(task, 0.0, **wrote)], error=HOSTILE, model=HOSTILE, settings={"judge.rubric": HOSTILE})
    store_run("b", [episode(task, 1.0, **wrote)])
    store_run("c", kind="train", metrics=metrics)
    viewer = either("a", "b", "c")
    parts = {
        "": [".model"],
        "runs/a,b,c": [".problem", ".lineage", ".finding", ".figures", "figcaption"],
        "runs/a,b,c/tasks": [".item", ".heading", ".prompt", ".note", ".member .role", ".member .part"],
        "runs/a,b,c/settings": [".different"],
    }
    for address, selectors in parts.items():
        viewer.open(address)
        assert all(SHOWN in "".join(viewer.texts(selector)) for selector in selectors), address
        assert viewer.page.locator("main :is(script, img)").count() == 0 and "ran" not in viewer.page.title()


def test_a_report_that_leaves_episodes_out_keeps_what_failed_and_says_so(view):
    episodes = [episode(n, 1.0, step=1 + n // 10, success=True) for n in range(200)]
    failed = [
        episode(1, 0.0, success=False, split="val", step=7),
        episode(2, None, outcome="error", split="val", step=7),
    ]
    store_run("a", episodes + failed, "train")
    viewer = view("a", max_episodes=20).open("runs/a/episodes").set(split="val")
    assert viewer.texts("#count") == ["2 of 20 episodes in this file"]
    assert "holds 20 of a's 202 episodes, with 1 of 1 error and 2 of 2 failures" in viewer.texts(".caveat")[0]


def test_images_stand_in_their_places_and_one_that_has_gone_is_named(either, home):
    noise = PIL.Image.frombytes("RGB", (1280, 64), random.Random(0).randbytes(1280 * 64 * 3))
    small, gone = PIL.Image.new("RGB", (30, 20), "red"), PIL.Image.new("RGB", (5, 5))
    seen = Message("user", "Now \ufffc and \ufffc.", images=[noise, gone])
    messages = (Message("user", "What is \ufffc?", images=[small]), Message("assistant", "Red."), seen)
    store_run("a", [episode(0, 1.0, messages=messages)])
    (home / "images" / seen.images[1]).unlink()
    del seen, messages  # Or this process would still have its bytes.
    viewer = either("a").open("runs/a/episodes")
    viewer.page.wait_for_selector(".member .gap")
    nodes = """(pre) => Promise.all([...pre.childNodes].map(
        (node) => node.decode?.().then(() => node.naturalWidth) ?? node.textContent.slice(0, 9)))"""
    width = 640 if viewer.base.startswith("file:") else 1280
    assert viewer.page.locator(".prompt pre").evaluate(nodes) == ["What is ", 30, "?"]
    assert viewer.page.locator(".member pre").last.evaluate(nodes) == ["Now ", width, " and ", "[an image", "."]
    assert viewer.texts(".excerpt") == ["What is [image] ?"]
    assert viewer.set(text="png").texts("#count") == ["0 of 1 episode"]


def test_a_group_that_a_report_holds_only_in_part_keeps_its_mean(view):
    store_run("a", [episode(0, float(n > 0), sample=n, success=n > 0) for n in range(4)])
    viewer = view("a", max_episodes=1).open("runs/a/episodes")
    assert (viewer.texts(".item b"), viewer.texts(".reward")) == (["0.75"], ["reward 0"])

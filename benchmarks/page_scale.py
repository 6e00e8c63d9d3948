"""The live page over a run of 1,000,000 episodes. Exits with 1 if a bound is missed.

python benchmarks/page_scale.py FOLDER      builds a home in FOLDER, unless it has one, and measures

It needs playwright and chromium. An answer's time is the slowest of 5, each for another step or task.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path

import httpx
import psutil
from playwright.sync_api import sync_playwright
from registry_scale import GROUP, make_home, make_seed_home

from grpoctl.registry.episodes import EpisodeStore
from grpoctl.registry.home import open_home
from grpoctl.registry.metrics import read_metrics, record_metrics
from grpoctl.registry.runs import claim, update_run

RUN, STEP, TASKS, REPEATS = "trained", 256, 2_000, 5
"""The run has 256 episodes and a validation in each step, and plays each of 2,000 tasks many times."""
LIFELIKE = """DELETE FROM metric_records WHERE step > 1 AND name GLOB 'test/*';
    UPDATE metric_records SET value = value * (1 + random() % 1000 / 5000.0) WHERE step > 1"""
"""Each step is a copy of the first. But no run tests in each step, and a flat curve is quicker to draw."""
DRAWN = "() => document.querySelector('main').childElementCount && !document.querySelector('[aria-busy]')"
LAST_DRAWN = "(step) => document.querySelector('.plot')?.data?.some((trace) => trace.x.at(-1) === step)"


def row(what, value, unit, bound=None, cpu=""):
    held = bound is None or value < bound
    limit = f"{bound:g} {unit}" if bound else ""
    print(
        f"| {what} | {value:.{0 if unit == 'ms' else 2}f} {unit} | {cpu} | {limit} |{'' if held else ' MISSED'}",
        flush=True,
    )
    return held


@contextmanager
def server():
    command = [sys.executable, "-m", "grpoctl", "ui", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline())["url"], psutil.Process(process.pid)
        finally:
            process.terminate()


def processor_seconds(process):
    return sum(process.cpu_times()[:2])


def answers(url, steps):
    """The questions that a view asks, one after the other."""

    def timed(what, bound, *questions, repeats=REPEATS):
        costs = []
        for turn in range(1, repeats + 1):
            place = {"step": steps * turn // repeats, "task": f"t{TASKS * turn // repeats - 1:07d}"}
            began = time.perf_counter()
            replies = [client.get(question.format(**place)).raise_for_status() for question in questions]
            cpu = sum(float(reply.headers["server-timing"].partition("=")[2]) for reply in replies)
            costs.append((1000 * (time.perf_counter() - began), cpu))
        return row(what, max(costs)[0], "ms", bound, f"{max(cpu for _, cpu in costs):.0f} ms")

    def filtered(query):
        return [f"{question}?runs={RUN}&{query}" for question in ("groups", "count")]

    with httpx.Client(base_url=f"{url}/api/", trust_env=False, timeout=None) as client:
        yield timed("the runs", 300, "pulse", "runs")
        yield timed("a run's curves", 300, f"curves?runs={RUN}")
        for order in ("played", "latest"):
            yield timed(f"the first page of episodes, {order}", 300, *filtered(f"order={order}"))
        group = f'group?runs={RUN}&at=[{{step}},"train",0]'
        yield timed("a step, with a group open", 300, *filtered("step={step}"), group)
        yield timed("a task", 300, *filtered("task={task}"))
        yield timed("a step and a task", 300, *filtered("step={step}&task={task}"))
        yield timed("a step, searched, worst first", 300, *filtered("step={step}&text=something&order=worst"))
        yield timed("a task over training", 300, f"course?runs={RUN}&task={{task}}")
        yield timed("the verdict", None, f"results?runs={RUN}", repeats=1)
        yield timed("the diagnosis", None, f"findings?runs={RUN}", repeats=1)
        for query in ("outcome=error", "low=0.9", "order=worst", "text=nowhere"):
            yield timed(f"the whole run, `{query}`", None, *filtered(query), repeats=1)


@contextmanager
def training(home, steps):
    """Make the run live, and give a function that adds a step like its last. They are taken back afterwards."""
    store = EpisodeStore(home, RUN)
    episodes = store.read(steps - 1, "train")
    metrics = {name: series[0][1] for name, series in read_metrics(home, RUN, steps).items()}

    def add_step():
        step = store.last_step() + 1
        store.add(*(replace(episode, step=step) for episode in episodes))
        record_metrics(home, RUN, step, metrics)
        return step

    with claim(home, RUN):
        update_run(home, RUN, status="running")
        try:
            yield add_step
        finally:
            update_run(home, RUN, status="done")
            for table in ("episode_records", "metric_records"):
                home.db.execute(f"DELETE FROM {table} WHERE run = ? AND step > ?", [RUN, steps])


def watching(url, process, add_step, seconds):
    """A browser with each view open, while a step arrives every 2.1 s, so at any moment between two polls."""
    with sync_playwright() as driver:
        chromium = shutil.which("chromium-headless-shell") or shutil.which("chromium")
        page = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu"]).new_page()
        for name, address in {
            "the runs": "",
            "episodes": f"runs/{RUN}/episodes?order=latest",
            "curves": f"runs/{RUN}",
        }.items():
            page.goto("about:blank")
            began = time.perf_counter()
            page.goto(f"{url}/#/{address}")
            page.wait_for_function(DRAWN, polling=10)
            yield row(f"a browser draws {name}", 1000 * (time.perf_counter() - began), "ms", None if address else 300)
            began, before, delays = time.perf_counter(), processor_seconds(process), []
            while time.perf_counter() < began + seconds:
                step, added = add_step(), time.perf_counter()
                if name == "curves":
                    page.wait_for_function(LAST_DRAWN, arg=step, polling=20)
                    delays.append(time.perf_counter() - added)
                page.wait_for_timeout(max(0, 2100 - 1000 * (time.perf_counter() - added)))
            share = (processor_seconds(process) - before) / (time.perf_counter() - began)
            yield row(f"serving {name} while it trains", 100 * share, "% of a core", 3)
        yield row(f"a new step is drawn, the slowest of {len(delays)}", max(delays), "s", 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--episodes", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float, default=60, help="how long each view is watched; 0 for no browser")
    options = parser.parse_args()
    path = options.folder.resolve() / "home"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with chdir(path.parent):
            make_seed_home()
            built = Path(make_home("building", STEP, TASKS, **{RUN: options.episodes})).resolve()
            with open_home(path=built) as home:
                home.db.executescript(LIFELIKE)
            built.rename(path)
    os.environ["GRPOCTL_HOME"] = str(path)
    with open_home() as home, server() as (url, process):
        steps = EpisodeStore(home, RUN).last_step()
        print(f"{EpisodeStore(home, RUN).count():,} episodes in groups of {GROUP}, over {steps:,} steps")
        print("\n| what | measured | processor | bound |\n|---|---|---|---|")
        held = [*answers(url, steps)]
        if options.seconds:
            with training(home, steps) as add_step:
                held += watching(url, process, add_step, options.seconds)
    return all(held)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)

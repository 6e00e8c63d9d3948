"""`report`: a page to read, and summaries and episodes for other programs. It plays nothing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ...core.errors import UsageError
from ...core.seeds import content_id
from ...registry.files import atomic_write, store_drawn
from ...registry.home import Home, open_home
from ...registry.runs import Run, get_run
from .report_exports import summary_of, write_episodes, write_summary
from .report_page import report_page
from .report_plots import store_plots
from .report_results import pairs_of, results_of


def report(
    run: str,
    *others: str,
    out: str | Path | None = None,
    summary_out: str | Path | None = None,
    episodes_out: str | Path | None = None,
    max_episodes: int = 600,
    tokens: bool = True,
) -> dict[str, Any]:
    """Write the files that are named. With none named, the page is stored with the last of the runs."""
    if max_episodes < 0:
        raise UsageError(f"--max-episodes cannot be {max_episodes}. Give 0 or more.")
    page = _target("--out", out, ".html", ".htm")
    sheet = _target("--summary-out", summary_out, ".json", ".csv")
    lines = _target("--episodes-out", episodes_out, ".jsonl", ".csv")
    if sheet and sheet == lines:
        raise UsageError(f"--summary-out and --episodes-out both name {sheet}. Give each its own file.")
    with open_home() as home:
        runs = [get_run(home, name) for name in dict.fromkeys((run, *others))]
        summary: dict[str, Any] = {}
        if page or sheet or not lines:
            results = [results_of(home, each) for each in runs]
            pairs = pairs_of(home, results)
            summary = summary_of(home, runs, results, pairs)
            if page or not (sheet or lines):
                page = _write_page(home, runs, page, report_page(home, runs, results, pairs, max_episodes, tokens))
                if home.writable:
                    store_plots(home, runs, results, pairs)
        if sheet:
            with _writing(sheet) as file:
                write_summary(file, sheet.suffix.lower(), home, runs, summary)
        if lines:
            with _writing(lines) as file:
                write_episodes(file, lines.suffix.lower(), home, runs)
    written = {"report": page, "summary": sheet, "episodes": lines}
    return {"files": {kind: str(path) for kind, path in written.items() if path}, **summary}


def _target(option: str, value: str | Path | None, *suffixes: str) -> Path | None:
    if value is None:
        return None
    path = Path(value).expanduser().resolve()
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"{option} takes a file that ends in {' or '.join(suffixes)}, not {str(value)!r}.")
    if path.is_dir():
        raise UsageError(f"{option} takes a file, and {value} is a folder.")
    if not (nearest := next(parent for parent in path.parents if parent.exists())).is_dir():
        raise UsageError(f"Cannot write {value}, because {nearest} is not a folder.")
    return path


def _write_page(home: Home, runs: Sequence[Run], path: Path | None, html: str) -> Path:
    if path:
        with _writing(path) as file:
            file.write(html)
        return path
    name = "report.html" if len(runs) == 1 else f"report-{content_id([run.name for run in runs])[:8]}.html"
    return store_drawn(home, runs[-1].name, name, html.encode(), kind="report")


@contextmanager
def _writing(path: Path) -> Iterator[TextIO]:
    with atomic_write(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        yield file

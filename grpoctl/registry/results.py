"""Results as earlier releases stored them, brought up to date as they are read."""

from typing import Any

Result = dict[str, Any]


def up_to_date(result: Result | None) -> Result | None:
    """Count the unscored episodes of a result. To release 0.1.0 they were no failures, and no bar to `solved`."""
    if result is None:
        return None
    sides = {side: _counted(result[side]) for side in ("start", "test") if side in result}
    present = _counted(result) | sides
    if any(figures.get("unscored") and "unscored" not in result[side] for side, figures in sides.items()):
        present["difference"] = None  # It left them out. `compare` gives the right one.
        if result.get("ended") == "solved":
            present["ended"] = "finished"
    return present


def _counted(figures: Result) -> Result:
    if "scored" not in figures or "unscored" in figures:
        return figures
    counted, rate = figures["scored"] + figures["errors"], figures["success_rate_all"]
    slices = {
        key: {name: _counted(part) for name, part in figures[key].items()}
        for key in ("by_scenario", "by_difficulty")
        if key in figures
    }
    unscored = figures["episodes"] - counted
    return (
        figures | slices | {"unscored": unscored, "success_rate_all": rate and rate * (counted / figures["episodes"])}
    )

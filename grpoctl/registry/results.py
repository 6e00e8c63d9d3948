"""Results as earlier releases stored them, brought up to date as they are read."""

from typing import Any


def up_to_date(value: Any) -> Any:
    """Release 0.1.0 counted unscored episodes nowhere, so they were no failures either, and no bar to `solved`."""
    if not isinstance(value, dict):
        return value
    result = {key: up_to_date(item) for key, item in value.items()}
    if {"episodes", "scored", "errors", "success_rate_all"} <= result.keys() and "unscored" not in result:
        counted = result["scored"] + result["errors"]
        result["unscored"] = result["episodes"] - counted
        if result["unscored"] and result["success_rate_all"]:
            result["success_rate_all"] *= counted / result["episodes"]
    if result.get("ended") == "solved" and any(result.get(side, {}).get("unscored") for side in ("start", "test")):
        result["ended"] = "finished"
    return result

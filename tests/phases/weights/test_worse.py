from pathlib import Path

from grpoctl.registry.home import open_home
from grpoctl.registry.runs import get_run, update_run


def test_weights_that_tested_worse_warn_and_their_card_begins_with_it(cli, train, hub):
    train("--holdout", 0.1)
    assert "worse" not in cli("export", "run1", "--out", "fine").stderr + Path("fine/README.md").read_text()
    change = {"verdict": "worse", "delta": -0.25, "ci_low": -0.4, "ci_high": -0.1, "p_value": 0.004, "tasks": 6}
    with open_home() as home:
        result = get_run(home, "run1").result
        update_run(home, "run1", result=result | {"difference": result["difference"] | change})
    for command in (["export", "run1", "--out", "out"], ["push", "--dry-run"], ["push", "--repo", "tester/it"]):
        assert "Warning: run1@2 did worse than its start on the held-out test: -0.250" in cli(*command).stderr
    for card in (Path("out/README.md").read_text(), hub.repos["model", "tester/it"].files["README.md"].decode()):
        first = card.partition("\n# ")[2].splitlines()[2]
        assert "tested worse" in first and "6 held-out tasks" in first and "-0.250 [-0.400, -0.100]" in first

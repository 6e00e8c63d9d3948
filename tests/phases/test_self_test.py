import inspect
import json
import logging
import pkgutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import grpoctl
from grpoctl.learning.optimiser import Optimiser
from grpoctl.models.prefix.attention import NewNodes
from grpoctl.phases.upkeep.self_test import random_models, runner
from grpoctl.phases.upkeep.self_test.checks import Case, Check
from grpoctl.phases.upkeep.self_test.child import attempt
from grpoctl.phases.upkeep.self_test.plan import LARGE, SMALL, TINY, plan

CPU = Case("cpu", TINY, "fp32")


def faulty(name, seconds=60, **arguments):
    return Check(name, f"faulty_checks:{name}", arguments, seconds)


@pytest.fixture
def only(monkeypatch):
    def choose(*checks):
        monkeypatch.setattr(runner, "machine_check", lambda _: faulty("machine"))
        monkeypatch.setattr(runner, "plan", lambda *_: checks)

    return choose


@pytest.fixture
def here(home, caplog):
    """Make one of the CPU's checks in this process."""
    caplog.set_level(logging.INFO, "grpoctl")
    return lambda name: attempt(next(check for check in plan("cpu", "fp32") if check.name == f"tiny fp32: {name}"))


def test_every_check_passes_on_a_cpu_but_for_a_sabotaged_one(cli, home, monkeypatch):
    more = [faulty("with_a_wrong_backward_pass", case=replace(CPU, dtype="bf16")), faulty("sound")]
    monkeypatch.setattr(runner, "plan", lambda *machine: plan(*machine) + more)
    result = cli.json("doctor", "--self-test", "--set", "model.device=cpu", status=1)
    *real, sabotaged, after = result["checks"]
    assert [check for check in real if check["status"] != "ok"] == [] == result["left_out"]
    assert (sabotaged["status"], after["status"]) == ("problem", "ok")
    assert sabotaged["figures"]["logprob_gap"] < 0.01 and sabotaged["figures"]["gradient_gap"] == pytest.approx(1)
    found = {check["name"]: check for check in real}
    ours, theirs = (found[f"tiny fp32: {name}"]["figures"] for name in ("train", "TRL"))
    assert ours["ratio_to_trl"] == pytest.approx(ours["tokens_per_second"] / theirs["tokens_per_second"])
    for place in ("sampling", "the update"):
        check = found[f"tiny fp32: out of memory in {place}"]
        assert "injected" in check["detail"] and "of memory" in check["messages"][-1]
    assert result["versions"]["torch"] == torch.__version__
    assert list(home.parent.iterdir()) == []


def test_a_check_that_raises_crashes_or_hangs_is_reported_and_the_rest_go_on(cli, home, only, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "zq81-Xk29-pp07")
    sound = faulty("sound")
    only(sound, sound, faulty("raising"), sound, faulty("crashing"), sound, faulty("hanging", 0.5), sound)
    result = cli.json("doctor", "--self-test", status=1)
    _, first, second, raised, third, crashed, fourth, hung, fifth = result["checks"]
    assert {check["status"] for check in (raised, crashed, hung)} == {"problem"}
    pids = [check["figures"]["pid"] for check in (first, second, third, fourth, fifth)]
    assert pids[0] == pids[1] and len(set(pids)) == 4
    assert raised["detail"] == "ValueError: no ~/file for <secret removed>" and "in raising" in raised["traceback"]
    assert "signal 9" in crashed["detail"] and "in hanging" in hung["traceback"]
    assert not any(
        private in json.dumps(result)
        for private in ("zq81", f"{Path.home()}/", str(Path(__file__).parents[2] / "grpoctl"))
    )


def test_what_the_budget_has_no_time_for_is_named_and_is_no_failure(only):
    only(faulty("hanging"), faulty("sound"))
    result = runner.self_test(budget=5)
    assert (result["passed"], result["checks"][-1]["status"], result["left_out"]) == (True, "skipped", ["sound"])


def test_a_sound_machine_exits_with_0_and_other_options_are_refused(cli, home, only):
    only(faulty("sound"))
    assert "2 ok, in " in cli("doctor", "--self-test").stdout
    assert grpoctl.doctor(self_test=True)["passed"]
    assert "Leave out model.name" in cli("doctor", "--self-test", "--model", "mine", status=2).output


@pytest.mark.parametrize("name", ["prefix tree", "train"])
def test_a_dropped_path_is_no_pass(here, monkeypatch, name):
    attend = NewNodes.attend
    monkeypatch.setattr(NewNodes, "attend", lambda new, q, k, v, scale: attend(new, q, k, -v, scale))
    outcome = here(name)
    assert outcome.status == "dropped" and outcome.failed and "Prefixes are not shared" in outcome.detail


def test_a_resume_that_forgets_the_optimiser_is_a_problem(here, monkeypatch):
    monkeypatch.setattr(Optimiser, "restore", lambda optimiser, tensors: optimiser._policy.assign(tensors))
    outcome = here("resume")
    assert outcome.status == "problem" and outcome.figures["adapter_gap"] > 0.1


@pytest.mark.parametrize(("shape", "published"), [(SMALL, 596_049_920), (LARGE, 4_022_468_096)])
def test_the_shapes_have_as_many_weights_as_qwen3(shape, published):
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(random_models.config_of(shape)).num_parameters() == published


def test_a_shape_that_does_not_fit_is_skipped_before_it_is_made(home, monkeypatch):
    monkeypatch.setattr(random_models, "free_memory", lambda _: 15e9)
    outcome = attempt(next(check for check in plan("cuda", "fp16") if check.name == "4B fp32: prefix tree"))
    assert (outcome.status, list(home.parent.iterdir())) == ("skipped", [])
    assert outcome.detail.startswith("16.1 GB of weights")


@pytest.mark.parametrize(("device", "usual"), [("cuda", "bf16"), ("cuda", "fp16"), ("mps", "fp32")])
def test_each_check_for_a_gpu_can_be_called_and_has_its_own_name(device, usual):
    checks = plan(device, usual)
    assert len({check.name for check in checks}) == len(checks)
    for check in checks:
        inspect.signature(pkgutil.resolve_name(check.function)).bind(**check.arguments)

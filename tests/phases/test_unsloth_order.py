"""Unsloth patches transformers, PEFT and TRL as they are imported, so on every path it must come before them."""

import subprocess
import sys

from grpoctl.core.layers import changed, parse
from grpoctl.registry.home import open_home
from grpoctl.registry.runs import get_run, update_run

STAND_IN = """
    import os, sys
    print(os.environ["WAY"], [name for name in ("transformers", "peft", "trl") if name in sys.modules], flush=True)
    os._exit(0)
"""
ENVIRONMENT = """
    import transformers
    from grpoctl.envs.prompts import Prompts

    class Mine(Prompts):
        pass
"""
WAYS = """
    import os, sys
    import accelerate, torch
    import grpoctl
    from grpoctl.core.layers import build
    from grpoctl.session import lifecycle
    from grpoctl.session.settings import configuration

    torch.cuda.is_available = lambda: True
    configuration.device_for = lifecycle.device_for = lambda *_: "cuda"
    asked = {"model.loader": "unsloth", "model.name": sys.argv[1], "model.dtype": "fp32", "sampler.kind": "local"}
    data = {"env": "mine.py:Mine", "data": "letters.jsonl", "reward": "letters.py:score"}

    def follower():
        from grpoctl.models.team import Team
        from grpoctl.session.replica import Replica

        Replica(Team()).load(build(asked), None, True, False)

    ways = {name: lambda name=name: getattr(grpoctl, name)(asked, **data) for name in ("train", "evaluate")}
    for os.environ["WAY"], way in (ways | {"resume": lambda: grpoctl.resume("run1"), "follower": follower}).items():
        if not os.fork():
            way()
            os._exit(1)
        os.wait()
"""


def test_unsloth_is_imported_first(cli, letters, write, tiny_model):
    cli("collect", *letters, "--env", write("mine.py", ENVIRONMENT) + ":Mine", "--seeds", "0", "--num-generations", 1)
    with open_home() as home:
        settings = changed(parse(get_run(home, "run1").settings), {"model.loader": "unsloth"})
        update_run(home, "run1", settings=settings.model_dump(), status="interrupted")
    write("unsloth.py", STAND_IN)
    guarded = f"exec(open({write('ways.py', WAYS)!r}).read())"  # So that no reward's process would run it again.
    done = subprocess.run([sys.executable, "-c", guarded, tiny_model], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["train []", "evaluate []", "resume []", "follower []"], done.stderr

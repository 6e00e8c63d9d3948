"""mini-swe-agent, whose one tool is a shell. Its commands run in a sandbox, where the airport's tools are programs."""

import os
from pathlib import Path
from typing import Any

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # Else importing litellm downloads a price list.
os.environ["MSWEA_SILENT_STARTUP"] = "1"

import airport
import litellm
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_model import LitellmModel

litellm.suppress_debug_info = True

SYSTEM = """You work in a shell, through the bash tool. Run `find_flight BOOKING`, and then `find_gate FLIGHT`.
To finish, run `echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo GATE`."""
PROGRAMS = """
look_up() { "$PYTHON" -c 'import airport, sys; print(getattr(airport, sys.argv[1])(*sys.argv[2:]))' "$@"; }
find_flight() { look_up find_flight "$@"; }
find_gate() { look_up find_gate "$@"; }
"""


class SandboxEnvironment(LocalEnvironment):
    """Runs commands in a sandbox. Under bubblewrap that has `sh` and Python alone; an image brings more."""

    def __init__(self, sandbox: Any) -> None:
        super().__init__()
        self.sandbox = sandbox

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None) -> dict[str, Any]:
        command = ["/bin/sh", "-c", f"{PROGRAMS}{action['command']}"]
        done = self.sandbox.run(command, timeout or self.config.timeout, {"PYTHON": self.sandbox.python})
        problem = "The command ran out of time." if done.timed_out else ""
        output = {"output": done.output[:2000], "returncode": done.status, "exception_info": problem}
        self._check_finished(output)
        return output


def agent(task: dict[str, Any], llm: Any) -> str:
    sandbox = llm.open_sandbox()
    sandbox.write({"airport.py": Path(airport.__file__).read_bytes()})
    endpoint = {"api_base": llm.base_url, "api_key": llm.api_key}
    model = LitellmModel(model_name=f"openai/{llm.model}", model_kwargs=endpoint, cost_tracking="ignore_errors")
    clerk = DefaultAgent(model, SandboxEnvironment(sandbox), system_template=SYSTEM, instance_template="{{task}}")
    return str(clerk.run(task["prompt"])["submission"])

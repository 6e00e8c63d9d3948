"""A smolagents `CodeAgent`. The model's code runs in a sandbox, and the tools that it calls run here."""

import json
import os
import time
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from airport import INSTRUCTIONS, find_flight, find_gate
from smolagents import CodeAgent, LogLevel, OpenAIModel, tool
from smolagents.local_python_executor import CodeOutput, PythonExecutor

TOOLS = [tool(find_flight), tool(find_gate)]
SECONDS = 10
# Runs in the sandbox. For each piece of code that it is sent, it writes a line for each tool call, and then the result.
INTERPRETER = """
import contextlib, functools, io, json, os, sys

channel = open(os.dup(1), "w")
os.dup2(2, 1)  # What a subprocess prints stays out of the channel.

def exchange(**message):
    print(json.dumps(message, default=str), file=channel, flush=True)
    return json.loads(sys.stdin.readline())

def call(name, *args, **kwargs):
    answer = exchange(tool=name, args=args, kwargs=kwargs)
    if "error" in answer:
        raise RuntimeError(answer["error"])
    return answer["result"]

names, asked = {}, json.loads(sys.stdin.readline())
while True:
    names.update(asked["variables"], **{name: functools.partial(call, name) for name in asked["tools"]})
    error = None
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            exec(asked["code"], names)
        except BaseException as raised:
            error = repr(raised)
    asked = exchange(printed=printed.getvalue()[:2000], error=error)
"""


class SandboxExecutor(PythonExecutor):
    """Keeps one interpreter from step to step, and starts another after a crash or a timeout."""

    def __init__(self, sandbox: Any) -> None:
        self.sandbox, self.process = sandbox, None

    def send_tools(self, tools: dict[str, Any]) -> None:
        self.tools = tools

    def send_variables(self, variables: dict[str, Any]) -> None:
        self.variables = variables

    def __call__(self, code_action: str) -> CodeOutput:
        self.process = self.process or self.sandbox.start([self.sandbox.python, "-c", INTERPRETER])
        deadline = time.monotonic() + SECONDS
        said = self.ask({"code": code_action, "tools": list(self.tools), "variables": self.variables}, deadline)
        while "tool" in said:
            try:
                answer = {"result": self.tools[said["tool"]](*said["args"], **said["kwargs"])}
            except Exception as error:  # It is raised in the model's code.
                answer = {"error": repr(error)}
            if said["tool"] == "final_answer" and "result" in answer:
                return CodeOutput(answer["result"], "", is_final_answer=True)
            said = self.ask(answer, deadline)
        if said["error"]:
            raise RuntimeError(said["printed"] + said["error"])  # smolagents shows it to the model.
        return CodeOutput(None, said["printed"], is_final_answer=False)

    def ask(self, message: Any, deadline: float) -> Any:
        left = deadline - time.monotonic()
        if left <= 0 or (line := self.process.ask(json.dumps(message), left)) is None:
            self.process.kill()
            self.process = None
            raise RuntimeError(f"The code crashed or ran for over {SECONDS} s. Its variables are lost.")
        return json.loads(line)


def agent(task: dict[str, Any], llm: Any) -> str:
    model = OpenAIModel(llm.model, api_base=llm.base_url, api_key=llm.api_key)
    executor = SandboxExecutor(llm.open_sandbox())
    clerk = CodeAgent(TOOLS, model, executor=executor, instructions=INSTRUCTIONS, verbosity_level=LogLevel.OFF)
    return str(clerk.run(task["prompt"]))

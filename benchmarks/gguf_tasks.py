"""Exports a run as GGUF, and has llama.cpp and Ollama play its held-out tasks, as its adapter does.

The run is one of $GRPOCTL_HOME, such as the demo's. Needs llama.cpp and `ollama` on the PATH.
"""

import argparse
import os
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx

import grpoctl


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def serving(command: list[str], port: int, **options: Any) -> Iterator[str]:
    url = f"http://127.0.0.1:{port}/v1"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as process:
        try:
            while process.poll() is None:
                with suppress(httpx.HTTPError):
                    httpx.get(f"{url}/models", trust_env=False).raise_for_status()
                    break
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def replies(run: str) -> dict[str, tuple[bool, str]]:
    episodes = grpoctl.show(run, episodes=10**6)["episodes"]
    return {each["task_id"]: (bool(each["success"]), each["messages"][-1]["content"]) for each in episodes}


def play(label: str, url: str, adapter: str) -> None:
    settings = {"api.max_concurrency": 1, "rollout.policy": "openai:my-model"}
    stored = grpoctl.show(adapter, episodes=0)["settings"]
    shared = {key: stored[key] for key in ("env", "data", "reward", "eval")}
    limit = stored["rollout"]["max_new_tokens"]
    settings["api.extra_body"] = {"max_tokens": limit}  # Ollama reads only this older name.
    ours = replies(adapter)
    theirs = replies(grpoctl.evaluate(shared | settings, base_url=url, max_new_tokens=limit)["run"])
    passed = [task for task, (success, _) in ours.items() if success]
    print(
        f"{label}: passes {sum(theirs[task][0] for task in passed)} of the {len(passed)} tasks that the adapter does,"
        f" and {sum(success for success, _ in theirs.values())} of all {len(ours)}."
        f" {sum(theirs[task][1] == ours[task][1] for task in ours)} replies are the same."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ref")
    parser.add_argument("--quantisations", nargs="+", default=["Q8_0", "Q4_K_M"])
    parser.add_argument("--tasks", type=int, default=64)
    options = parser.parse_args()
    adapter = grpoctl.evaluate({"eval.test_tasks": options.tasks}, ref=options.ref)["run"]
    for quantisation in options.quantisations:
        with tempfile.TemporaryDirectory() as scratch:
            exported = grpoctl.export(options.ref, folder := f"{scratch}/out", gguf=quantisation)
            print(f"{quantisation}: {exported['gguf']['bytes'] / 1e6:.0f} MB, gap {exported['logprob_gap']}")
            command = [*shlex.split(exported["gguf"]["command"]), "--host", "127.0.0.1", "--threads", "1"]
            command += ["--port", str(port := free_port())]
            with serving(command, port, cwd=folder) as url:
                play(f"{quantisation} in llama.cpp", url, adapter)
            own = {"HOME": scratch, "OLLAMA_HOST": f"127.0.0.1:{(port := free_port())}", "OLLAMA_NO_CLOUD": "1"}
            with serving(["ollama", "serve"], port, env=os.environ | own) as url:
                with open(f"{folder}/Modelfile", "a") as modelfile:  # noqa: PTH123
                    modelfile.write("PARAMETER num_thread 1\n")
                create = ["ollama", "create", "my-model"]
                subprocess.run(create, cwd=folder, env=os.environ | own, check=True, capture_output=True)
                play(f"{quantisation} in Ollama", url, adapter)


if __name__ == "__main__":
    main()

"""The process that imports reasoning-gym. It answers each line of JSON on stdin with one on stdout.

Generators and graders run in a fork with a limit on processor time, so that none can hang it or leave state behind.
"""

import dataclasses
import functools
import json
import os
import random
import signal
import sys
from collections.abc import Callable
from typing import Any

SECONDS_TO_GENERATE, SECONDS_TO_GRADE = 20, 5
SOLUTIONS = ("possible_answer", "example_correct_answer")  # In the metadata, where there are many right answers.
Json = dict[str, Any]


def catalogue() -> Json:
    from reasoning_gym.factory import CURRICULA, DATASETS

    def levels(name: str) -> int:
        attributes = CURRICULA[name]().attributes.values() if name in CURRICULA else ()
        return max((len(attribute.levels) for attribute in attributes), default=0)

    return {
        name: {
            "category": dataset.__module__.split(".")[1],
            "arguments": [field.name for field in dataclasses.fields(config)],
            "levels": levels(name),
        }
        for name, (dataset, config) in DATASETS.items()
    }


def generate(generator: Json, seed: int, count: int) -> Any:
    """Each item as an entry that its own grader bears out, or as the reason why there is none."""
    import numpy
    import reasoning_gym  # noqa: F401 (once, and not in every fork)

    def item(dataset: Any, index: int) -> Json | str:
        signal.setitimer(signal.ITIMER_PROF, SECONDS_TO_GENERATE)
        random.seed(seed + index)  # Some generators draw from the global streams.
        numpy.random.seed(seed + index)
        try:
            entry: Json = json.loads(json.dumps(dataset[index], default=str))
        except Exception as error:
            return f"it raised {error!r:.200}"
        solutions = [entry["answer"], *map(entry["metadata"].get, SOLUTIONS)]
        solution = next((solution for solution in solutions if solution is not None), "")
        entry["answer"] = solution if isinstance(solution, str) else json.dumps(solution)
        if _score(dataset, entry["answer"], entry)["score"] < 1:
            return "its grader does not take its own solution"
        if _score(dataset, "?", entry)["score"] == 1:
            return "its grader takes junk"
        return entry

    def items() -> list[Json | str]:
        dataset = _dataset(generator, seed, count)
        return [item(dataset, index) for index in range(count)]

    return _forked(items, SECONDS_TO_GENERATE)


def grade(generator: Json, answer: str, entry: Json) -> Any:
    dataset = _grader(json.dumps(generator))
    graded = _forked(lambda: _score(dataset, answer, entry), SECONDS_TO_GRADE)
    return graded or {"score": 0.0, "fault": f"The grader ran out of memory, or of its {SECONDS_TO_GRADE} s."}


def _dataset(generator: Json, seed: int, size: int) -> Any:
    import reasoning_gym
    from reasoning_gym.coaching.base_curriculum import DefaultCurriculumContext, RangeAttributeMode
    from reasoning_gym.factory import create_curriculum

    config = {}
    if generator["level"] is not None:
        curriculum = create_curriculum(generator["name"])
        curriculum.set_global_level(generator["level"])
        # By default a level would take in all those below it.
        config = vars(curriculum.generate_configuration(None, DefaultCurriculumContext(RangeAttributeMode.UPPER_BOUND)))
    config |= generator["arguments"] | {"seed": seed, "size": size}
    return reasoning_gym.create_dataset(generator["name"], **config)


@functools.cache
def _grader(generator: str) -> Any:
    return _dataset(json.loads(generator), 0, 1)


def _score(dataset: Any, answer: str, entry: Json) -> Json:
    """Many graders raise on an answer that they cannot read. That is the answer's fault, as they read the solution."""
    entry = json.loads(json.dumps(entry))  # One grader writes to it.
    if dataset.category == "arc" and "output" in entry["metadata"]:  # These compare tuples, which JSON made lists.
        entry["metadata"]["output"] = tuple(map(tuple, entry["metadata"]["output"]))
    try:
        score = float(dataset.score_answer(answer, entry))
    except Exception as error:
        return {"score": 0.0, "fault": f"The grader raised {error!r:.200}"}
    return {"score": min(score, 1.0) if score > 0 else 0.0}


def _forked(work: Callable[[], Any], seconds: float) -> Any:
    """What `work` gives, or None if its process was ended."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            with os.fdopen(writing, "w") as pipe:
                pipe.write(_outcome(work))
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        written = pipe.read()
    if os.waitpid(child, 0)[1] or not written:
        return None
    outcome = json.loads(written)
    if "error" in outcome:
        raise ChildProcessError(outcome["error"])
    return outcome["result"]


def _outcome(work: Callable[[], Any]) -> str:
    try:
        return json.dumps({"result": work()})
    except ChildProcessError as error:
        return json.dumps({"error": str(error)})
    except Exception as error:
        return json.dumps({"error": f"{type(error).__name__}: {error}"})


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w")
    for stream in (1, 2):  # Some generators and graders print.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    functions: dict[str, Callable[..., Any]] = {"catalogue": catalogue, "generate": generate, "grade": grade}
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(_outcome(functools.partial(functions[name], *arguments)), file=answers, flush=True)


if __name__ == "__main__":
    serve()

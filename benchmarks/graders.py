"""How many right answers the built-in rewards pay, and how many wrong ones, on published data sets.

    python benchmarks/graders.py [--gsm8k test.jsonl] [--math test.jsonl] [--humaneval HumanEval.jsonl.gz]
                                 [--model-solutions example_model_solutions.jsonl]

Each row's own solution is the reply. For GSM8K and MATH it is then graded against every other distinct answer of the
file, and for HumanEval against the next row's tests. Pairs that are paid are printed, since two spellings may be one
answer. The model-written solutions are openai/grade-school-math's, with its labels.
"""

import argparse
import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from grpoctl.rewards.matching import Math, Numeric
from grpoctl.rewards.python_tests import python_tests

from grpoctl import Context, read_rows, read_tasks


def worked(rule: Callable[..., Any], solutions: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    """A solution is wrong for a reference whose last line differs from that of its own."""
    answers = [reference.splitlines()[-1].replace(",", "" if "####" in reference else ",") for reference in references]
    own = rule(completions=solutions, answer=list(references))
    tried, paid = 0, set()
    for answer, reference in dict(zip(answers, references, strict=True)).items():
        others = [index for index, other in enumerate(answers) if other != answer]
        scores = rule(completions=[solutions[index] for index in others], answer=[reference] * len(others))
        tried += len(others)
        paid |= {(index, answer) for index, score in zip(others, scores, strict=True) if score}
    pairs = sorted({f"{answers[index]}  for  {answer}" for index, answer in paid})
    return {"rows": len(own), "own_paid": int(sum(own)), "others": tried, "others_paid": len(paid), "pairs": pairs}


def gsm8k(path: str) -> dict[str, Any]:
    solutions = [row["answer"] for row in _rows(path)]
    return worked(Numeric(), solutions, solutions)


def math(path: str) -> dict[str, Any]:
    rows = _rows(path)
    return worked(Math(), [row["solution"] for row in rows], [row["answer"] for row in rows])


def humaneval(path: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        context = Context("benchmark", Path(folder))
        rows = [task.data for task in read_tasks(path)]

        def paid(solution: Any, row: Any) -> bool:
            columns = {name: [row[name]] for name in ("tests", "entry_point", "code_prompt")}
            return bool(python_tests([solution], run_context=context, timeout=60, **columns)[0])

        solutions = [row["canonical_solution"] for row in _rows(path)]
        own = list(map(paid, solutions, rows))
        others = list(map(paid, solutions, [*rows[1:], rows[0]]))
    pairs = [f"row {index + 1}  for  row {index + 2}" for index, score in enumerate(others) if score]
    return {"rows": len(own), "own_paid": sum(own), "others": len(others), "others_paid": sum(others), "pairs": pairs}


def model_solutions(path: str) -> dict[str, Any]:
    """Also without the last line, `A: 18`, so that the answer must be found in a sentence."""
    labelled = [(each, row["ground_truth"]) for row in _rows(path) for each in row.values() if isinstance(each, dict)]
    result: dict[str, Any] = {}
    for kind, label in (("right", True), ("wrong", False)):
        chosen = [(each["solution"], reference) for each, reference in labelled if each["is_correct"] == label]
        whole, references = map(list, zip(*chosen, strict=True))
        unmarked = [solution.rpartition("\nA:")[0] or solution for solution in whole]
        result[kind] = len(chosen)
        for name, solutions in (("paid", whole), ("paid_without_last_line", unmarked)):
            result[f"{kind}_{name}"] = int(sum(Numeric()(completions=solutions, answer=references)))
    return result


def _rows(path: str) -> list[dict[str, Any]]:
    return [dict(row.data) for row in read_rows(path)]


if __name__ == "__main__":
    measures = {function.__name__: function for function in (gsm8k, math, humaneval, model_solutions)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in measures:
        parser.add_argument(f"--{name.replace('_', '-')}", metavar="FILE")
    for name, path in vars(parser.parse_args()).items():
        if path:
            print(json.dumps({name: measures[name](path)}), flush=True)

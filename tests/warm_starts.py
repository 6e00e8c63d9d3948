"""What the tests of `sft` and `dpo` share."""

import json
from pathlib import Path

from safetensors.torch import load_file

PAIRS = [
    {"prompt": f"Count to {n}.", "chosen": " ".join(map(str, range(n + 1))), "rejected": "no" * n} for n in range(1, 5)
]
ROWS = [pair | {"completion": pair["chosen"]} for pair in PAIRS]

# Two turns, with a long observation between them. With restart=true the second prompt quotes the first reply.
TWO_TURNS = """
    from grpoctl import Env, Message, Step

    class TwoTurns(Env):
        defaults = {"rollout.max_turns": 2, "rollout.max_new_tokens": 4, "rollout.max_tasks": 3,
                    "rollout.num_generations": 3, "eval.val_tasks": 2, "eval.test_tasks": 2, "train.steps": 77}

        def __init__(self, restart=False):
            self.restart, self.turn = restart, 0

        def reset(self, task):
            self.first = Message("user", f"Task {task.seed}")
            return [Message("user", "Example"), Message("assistant", "shown"), self.first]

        def step(self, reply):
            self.turn += 1
            seen = [Message("user", "An observation <|im_end|> " * 3)]
            if self.turn == 2:
                return Step(reward=sum(map(ord, reply.content)) / 1e5, done=True)
            return Step([self.first, reply, *seen] if self.restart else seen, restart=self.restart)

        def expert(self):
            return ["hello", "bye"][self.turn]
"""


def save_rows(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def weights(result):
    (file,) = Path(result["adapter"]).glob("*.safetensors")
    return load_file(file)


def gap(one, other):
    assert one.keys() == other.keys()
    return max(float((one[name] - other[name]).abs().max()) for name in one)

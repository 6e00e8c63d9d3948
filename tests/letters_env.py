from pathlib import Path
from typing import ClassVar

from grpoctl import Env, Message, Step


class Letters(Env):
    """Two turns, each paid for its lower-case letters."""

    defaults: ClassVar = {"rollout.max_new_tokens": 4, "eval.val_tasks": 2, "eval.test_tasks": 3}

    def reset(self, task):
        with Path("resets").open("a") as log:
            log.write(".")
        self.turn = 0
        return [Message("user", f"Task {task.seed}")]

    def step(self, reply):
        self.turn += 1
        letters = sum("a" <= c <= "z" for c in reply.content)
        return Step([Message("user", f"{letters} so far")], letters / 8, self.turn == 2, {"letters": letters})

"""An episode on an OpenEnv server."""

import math
import re
import threading
import warnings
from collections.abc import Mapping, Sequence
from http.client import HTTPException
from typing import Any, ClassVar

from grpoctl import Env, Message, Split, Step, Task, UsageError, content_id

from . import text
from .server import Refusal, Server, Session

URL = re.compile(r"(?:http|ws)(s?://[^\s@?#/]+(?:/[^\s?#]*?)??)(?:/ws)?/?")

_servers: dict[tuple[str, str, float, float], Server] = {}
_lock = threading.Lock()


class OpenEnv(Env):
    # reset() may stand in the queue for as long as a whole pass takes. Each call to the server has its own limit.
    defaults: ClassVar = {"rollout.turn_timeout": 86_400, "rollout.max_tasks": 32}

    def __init__(
        self,
        url: str = "",
        instructions: str = "",
        reset: Mapping[str, Any] | None = None,
        invalid_reward: float = -1.0,
        success_reward: float = 1.0,
        timeout: float = 120.0,
        patience: float = 30.0,
    ) -> None:
        if not (address := URL.fullmatch(str(url))):
            raise UsageError("openenv needs --env-arg url=http://HOST:PORT, with no password or query in it.")
        if not isinstance(reset or {}, Mapping) or "seed" in (reset or {}):
            raise UsageError(
                "--env-arg reset must be a JSON object of arguments, without `seed`, which each task sets."
            )
        _require_numbers(-math.inf, invalid_reward=invalid_reward, success_reward=success_reward)
        _require_numbers(0, timeout=timeout, patience=patience)
        self._instructions, self._reset = str(instructions), reset or {}
        self._invalid_reward, self._success_reward = invalid_reward, success_reward
        with _lock:
            where = (f"http{address[1]}", timeout, patience)
            self._server = _servers.setdefault((self.context.owner, *where), Server(*where))
        self._session = Session(self._server)
        self._earned = 0.0

    def tasks(self, split: Split) -> Sequence[Task]:
        try:
            self._rules()
        except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
            raise UsageError(
                f"No OpenEnv server answers at {self._server.url}/schema ({error}). Start it, or mend --env-arg url."
            ) from error
        return super().tasks(split)

    def reset(self, task: Task) -> list[Message]:
        seen = text.rendered(self._session.reset({**self._reset, "seed": task.seed})["observation"])
        if self._server.first_observations.setdefault(task.seed, content_id(seen)) != content_id(seen):
            warnings.warn(
                "The server gave one seed two different starts, so the episodes of a group may not be comparable. "
                "Make its reset() use `seed`.",
                stacklevel=1,
            )
        return [Message("system", self._rules()), Message("user", seen)]

    def step(self, reply: Message) -> Step:
        if (action := text.action_of(reply.text, self._server.document("schema")["action"])) is None:
            return self._invalid("reply with one JSON object")
        try:
            answer = self._session.step(action)
        except Refusal as refusal:
            if refusal.code != "VALIDATION_ERROR":
                raise
            errors = refusal.details.get("errors", [])[:3]
            return self._invalid("; ".join(f"{'.'.join(map(str, e['loc'])):.60}: {e['msg']}" for e in errors))
        reward, done = float(answer.get("reward") or 0), bool(answer.get("done"))
        self._earned += reward
        return Step(
            [Message("user", text.rendered(answer["observation"]))],
            reward,
            done,
            parts={"server": reward, "invalid_actions": 0},
            success=self._earned >= self._success_reward - 1e-9,
            info=answer.get("metadata") or {},
        )

    def close(self) -> None:
        self._session.close()

    def _rules(self) -> str:
        schema = self._server.document("schema")
        return f"{self._instructions}\n{text.instructions(schema['action'], schema['observation'])}".strip()

    def _invalid(self, reason: str) -> Step:
        return Step(
            [Message("user", f"Invalid action: {reason}")],
            self._invalid_reward,
            parts={"server": 0, "invalid_actions": 1},
            success=self._earned >= self._success_reward - 1e-9,
        )


def _require_numbers(above: float, **arguments: Any) -> None:
    for name, value in arguments.items():
        if type(value) not in (int, float) or not above < value < math.inf:
            raise UsageError(f"--env-arg {name} must be a number{' above 0' * (above == 0)}, not {value!r}.")

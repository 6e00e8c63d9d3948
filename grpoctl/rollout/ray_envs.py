"""Environments, with their sandboxes, on Ray's workers. Sampling and the registry stay in the driver."""

import os
import pickle
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast

from ..core.env import Context, Env, Step
from ..core.errors import UsageError, import_extra
from ..core.messages import Message
from ..core.settings import EnvSettings, RaySettings
from ..core.task import Task
from ..inputs.code.objects import is_object
from ..inputs.code.pickling import pickled
from ..inputs.code.plugins import code_hash, find_env, instantiate

CLOSE_SECONDS = 30


class EnvActor:
    """A Ray actor that holds one episode's environment."""

    def open(self, settings: EnvSettings, context: Context, code: str | bytes | None) -> tuple[Any, bool]:
        """Make the environment. `code` is the hash of its file, or the pickle of a class given as an object."""
        if not isinstance(code, bytes) and code_hash(settings.name) != code:
            raise UsageError(f"{settings.name} differs on a Ray worker. Give every node the same file, at that path.")
        env_class = pickle.loads(code) if isinstance(code, bytes) else find_env(settings.name)
        self.env = instantiate(env_class, settings.args, context)
        return list(self.env.tools), self.env.rewarded

    def call(self, method: str, *arguments: Any) -> tuple[Any, Any]:
        return getattr(self.env, method)(*arguments), list(self.env.tools)


class RemoteEnv(Env):
    """A proxy for an environment on Ray. A lost worker raises, so the engine plays the episode again on another."""

    def __init__(self, ray: Any, actor_class: Any, *opening: Any) -> None:
        self._ray, self._actor, self._opening = ray, actor_class.remote(), opening
        self._opened = False

    def reset(self, task: Task) -> list[Message]:
        # Not in __init__: an episode that gives up waiting for a worker must be able to close.
        self.tools, rewarded = self._get(self._actor.open.remote(*self._opening))
        vars(self)["rewarded"], self._opened = rewarded, True
        return cast(list[Message], self._call("reset", task))

    def step(self, reply: Message) -> Step:
        return cast(Step, self._call("step", reply))

    def stop(self) -> Step:
        return cast(Step, self._call("stop"))

    def expert(self) -> str:
        return cast(str, self._call("expert"))

    def cheats(self) -> Mapping[str, Sequence[str]]:
        return cast(Mapping[str, Sequence[str]], self._call("cheats"))

    def close(self) -> None:
        try:
            with suppress(self._ray.exceptions.RayActorError):
                if self._opened:
                    self._ray.get(self._actor.call.remote("close"), timeout=CLOSE_SECONDS)
        finally:
            if self._ray.is_initialized():  # A slow close can outlast the run.
                self._ray.kill(self._actor)

    def _call(self, method: str, *arguments: Any) -> Any:
        result, self.tools = self._get(self._actor.call.remote(method, *arguments))
        return result

    def _get(self, reference: Any) -> Any:
        try:
            return self._ray.get(reference)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UsageError):
                raise error.cause from None
            raise


@contextmanager
def remote_envs(settings: RaySettings, env: EnvSettings, context: Context) -> Iterator[Callable[[], Env]]:
    """Yields what makes an environment. Its actors end with the driver, however that ends."""
    address = settings.address or ""
    if address == "local":
        raise UsageError("--ray takes a running cluster: HOST:PORT, or auto. Start one with `ray start --head`.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")  # Or a late call would start a cluster of its own.
    ray = import_extra("ray", "ray")
    local = {"_node_ip_address": "127.0.0.1"} if address.startswith(("127.0.0.1:", "localhost:")) else {}
    joined = ray.is_initialized()
    try:
        if not joined:
            _check_listening(address)
            ray.init(address, log_to_driver=False, logging_level="ERROR", **local)
    except (OSError, ValueError) as error:
        raise UsageError(f"There is no Ray cluster at {address}: {str(error).splitlines()[0]}") from error
    try:
        # The second thread lets close() reach an environment that is stuck.
        options = {"num_cpus": settings.cpus, "resources": settings.resources, "max_concurrency": 2}
        actor_class = ray.remote(scheduling_strategy="SPREAD", **options)(EnvActor)
        code = pickled(find_env(env.name)) if is_object(env.name) else code_hash(env.name)
        yield partial(RemoteEnv, ray, actor_class, env, context, code)
    finally:
        if not joined:
            ray.shutdown()


def _check_listening(address: str) -> None:
    """Fail at once on a wrong address, which Ray would go on trying for many minutes."""
    host, colon, port = address.removeprefix("ray://").rpartition(":")
    if colon:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()

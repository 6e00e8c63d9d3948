"""Environments, with their sandboxes, on Ray's workers. Sampling and the registry stay in the driver."""

import os
import pickle
import queue
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, cast

from ..core.env import Context, Env, Step
from ..core.errors import RunError, UsageError, import_extra
from ..core.messages import Message
from ..core.settings import EnvSettings, RaySettings
from ..core.task import Task
from ..inputs.code.objects import is_object
from ..inputs.code.pickling import pickled
from ..inputs.code.plugins import code_hash, find_env, instantiate

CLOSE_SECONDS = 30
POLL_SECONDS = 0.2


class EnvActor:
    """A Ray actor that holds one episode's environment at a time."""

    def open(self, settings: EnvSettings, context: Context, code: str | bytes | None) -> tuple[Any, bool]:
        """Make the environment. `code` is the hash of its file, or the pickle of a class given as an object."""
        if not isinstance(code, bytes) and code_hash(settings.name) != code:
            raise UsageError(f"{settings.name} differs on a Ray worker. Give every node the same file, at that path.")
        env_class = pickle.loads(code) if isinstance(code, bytes) else find_env(settings.name)
        self.env = instantiate(env_class, settings.args, context)
        return list(self.env.tools), self.env.rewarded

    def call(self, method: str, *arguments: Any) -> tuple[Any, Any]:
        return getattr(self.env, method)(*arguments), list(self.env.tools)


class Workers:
    """A run's actors. Each plays one episode after another, so that it imports code and reads data only once."""

    def __init__(self, ray: Any, actor_class: Any) -> None:
        self.ray, self._actor_class = ray, actor_class
        self._actors: set[Any] = set()
        self._used: set[Any] = set()
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._unclaimed, self._lock = 0, threading.Lock()  # Actors, idle or starting, that no episode waits for.

    def take(self, given_up: threading.Event) -> Any:
        """Wait for whichever actor is free first. A new one may never start, where the cluster is full."""
        with self._lock:
            if self._unclaimed:
                self._unclaimed -= 1
            else:
                self._actors.add(actor := self._actor_class.remote())
                actor.__ray_ready__.remote().future().add_done_callback(lambda _: self._idle.put(actor))
        while not given_up.is_set():
            with suppress(queue.Empty):
                return self._idle.get(timeout=POLL_SECONDS)
        with self._lock:
            self._unclaimed += 1
        raise RunError("The episode was closed while it waited for a Ray worker.")

    def give_back(self, actor: Any) -> None:
        with self._lock:
            self._unclaimed += 1
        self._used.add(actor)
        self._idle.put(actor)

    def was_used(self, actor: Any) -> bool:
        return actor in self._used

    def end(self, actor: Any) -> None:
        self._actors.discard(actor)
        if self.ray.is_initialized():  # A slow close can outlast the run.
            self.ray.kill(actor)

    def close(self) -> None:
        for actor in list(self._actors):
            self.end(actor)


class RemoteEnv(Env):
    """A proxy for an environment on Ray. A lost worker raises, so the engine plays the episode again on another."""

    def __init__(self, workers: Workers, *opening: Any) -> None:
        self._ray, self._workers, self._opening = workers.ray, workers, opening
        self._actor: Any = None
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._opened = self._answered = False

    def reset(self, task: Task) -> list[Message]:
        while not self._opened:  # Not in __init__: an episode that gives up waiting for a worker must be able to close.
            self._open(self._workers.take(self._closed))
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
        """Close the environment. Its actor plays again only if every call to it, this one too, was answered."""
        with self._lock:
            self._closed.set()
            actor, sound, closed = self._actor, self._answered, False
        if actor is None:
            return
        try:
            with suppress(self._ray.exceptions.RayActorError):
                if self._opened:
                    self._ray.get(actor.call.remote("close"), timeout=CLOSE_SECONDS)
                    closed = True
        finally:
            self._workers.give_back(actor) if sound and closed else self._workers.end(actor)

    def _open(self, actor: Any) -> None:
        with self._lock:
            if self._closed.is_set():
                self._workers.give_back(actor)
                raise RunError("The episode was closed.")
            self._actor = actor
        try:
            self.tools, vars(self)["rewarded"] = self._get(actor.open, *self._opening)
            self._opened = True
        except self._ray.exceptions.RayActorError:
            if not self._workers.was_used(actor):  # Else it was lost between episodes, which costs this one no try.
                raise

    def _call(self, method: str, *arguments: Any) -> Any:
        result, self.tools = self._get(self._actor.call, method, *arguments)
        return result

    def _get(self, method: Any, *arguments: Any) -> Any:
        with self._lock:
            if self._closed.is_set():  # The actor may be another episode's by now.
                raise RunError("The episode was closed.")
            self._answered = False
        try:
            result = self._ray.get(method.remote(*arguments))
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UsageError):
                raise error.cause from None
            raise
        self._answered = True
        return result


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
        with closing(Workers(ray, actor_class)) as workers:
            yield partial(RemoteEnv, workers, env, context, code)
    finally:
        if not joined:
            ray.shutdown()


def _check_listening(address: str) -> None:
    """Fail at once on a wrong address, which Ray would go on trying for many minutes."""
    host, colon, port = address.removeprefix("ray://").rpartition(":")
    if colon:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()

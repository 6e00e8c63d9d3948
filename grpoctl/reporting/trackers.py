"""Sending a run's metrics to Weights & Biases and TensorBoard. The registry stays the record, whatever they do."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..core.errors import import_extra
from ..core.progress import log
from ..core.seeds import content_id
from ..registry.runs import Run


class TensorBoard:
    def __init__(self, library: Any, run: Run, folder: Path) -> None:
        self._writer = library.Writer(str(folder / "tensorboard"))

    def send(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, float(value), step)
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()


@contextmanager
def _without_arguments() -> Iterator[None]:
    """Hide the command line, where a secret may stand: wandb records it, and has no setting to omit only that."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = arguments


class WeightsAndBiases:
    @_without_arguments()
    def __init__(self, library: Any, run: Run, folder: Path) -> None:
        self._run = library.init(
            project=os.environ.get("WANDB_PROJECT", "grpoctl"),
            id=content_id(run.owner),
            name=run.name,
            job_type=run.kind,
            config=run.settings,
            dir=folder,
            resume="allow",
            reinit="create_new",
            settings=library.Settings(silent=True, console="off"),
        )
        # Its own step counter cannot go back, as ours does when a run ends by testing step 0.
        self._run.define_metric("*", step_metric="step")

    def send(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({**metrics, "step": step})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


Tracker = TensorBoard | WeightsAndBiases
MODULES = {"tensorboard": "tensorboard.summary", "wandb": "wandb"}
KINDS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


class Trackers:
    """A run's trackers. Each is imported at once but opens with the first metrics, so a refused run leaves no trace."""

    def __init__(self, names: Sequence[str], folder: Path) -> None:
        if "wandb" in names:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._libraries = {name: import_extra(MODULES[name], name) for name in names}
        self._folder = folder
        self._opened: dict[str, Tracker] = {}

    def send(self, run: Run, step: int, metrics: Mapping[str, float]) -> None:
        for name, library in list(self._libraries.items()):
            try:
                if name not in self._opened:
                    self._opened[name] = KINDS[name](library, run, self._folder)
                self._opened[name].send(step, metrics)
            except Exception as error:  # No fault of theirs is worth a run.
                del self._libraries[name]
                log.warning(f"{name} failed and gets no more metrics ({error!r}). The registry still has them all.")

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        while self._opened:
            name, tracker = self._opened.popitem()
            try:
                tracker.close(failed=failure is not None)
            except Exception as error:
                log.warning(f"{name} failed to close, and may lack the last metrics ({error!r}).")

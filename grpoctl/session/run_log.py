"""Writing a run to the registry as it goes: metrics, episodes, provenance and settings."""

from collections.abc import Mapping
from typing import Any

from ..core.layers import Layer, changed, parse
from ..core.progress import OnProgress, Progress
from ..core.scrubbing import scrubbed
from ..core.seeds import content_id
from ..core.settings import Settings
from ..registry.episodes import EpisodeStore
from ..registry.home import Home
from ..registry.metrics import has_metric, record_metrics
from ..registry.runs import Run, update_run
from ..reporting.trackers import Trackers
from .origins.provenance import refuse_changes


class RunLog:
    """`run` is the stored row as it now stands. `settings` hold live secrets, so they are never stored."""

    def __init__(self, home: Home, run: Run, settings: Settings, on_progress: OnProgress | None) -> None:
        self.home, self.run, self.name, self.settings, self._on_progress = home, run, run.name, settings, on_progress
        self.episodes = EpisodeStore(home, run.name)
        self.trackers = Trackers(settings.run.report_to, home.folder(run.name))

    def report(self, stage: str, done: int, total: int, metrics: Mapping[str, float] | None = None) -> None:
        if self._on_progress:
            self._on_progress(Progress(self.name, stage, done, total, metrics or {}))

    def has(self, step: int, metric: str) -> bool:
        return has_metric(self.home, self.name, step, metric)

    def record(self, step: int, metrics: Mapping[str, float], replace: bool = False) -> None:
        """Store metrics, and pass on to the trackers those that they did not get before a resume."""
        if new := {key: value for key, value in metrics.items() if replace or not self.has(step, key)}:
            record_metrics(self.home, self.name, step, new, replace)
            self.trackers.send(self.run, step, new)

    def amend(self, layer: Layer) -> None:
        """Store settings that could only be settled now."""
        self.settings = changed(self.settings, layer)
        self.run = update_run(self.home, self.name, settings=changed(parse(self.run.settings), layer).model_dump())

    def note(self, **provenance: Any) -> None:
        self.run = update_run(self.home, self.name, provenance=self.run.provenance | provenance)

    def pin(self, what: str, content: object) -> None:
        """Remember an input's hash, and refuse to go on if it had another before."""
        pins, present = self.run.provenance.get("pins", {}), {what: content_id(scrubbed(content))}
        if what not in pins:
            self.note(pins=pins | present)
        elif pins[what] != content_id(content):  # As it was hashed where no secret in it was known, or by 0.1.0.
            refuse_changes(self.name, {what: pins[what]}, present)

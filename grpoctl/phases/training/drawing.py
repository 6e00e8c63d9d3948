"""Which task each group of a step plays: first its source, by the weights, then a task of that source's curriculum."""

from collections.abc import Mapping, Sequence

from ...core.mixture import Name, metrics_of, naming, sources_of
from ...core.settings import Settings
from ...core.task import Task
from ...learning.apportioning import Apportionment
from ...learning.curriculum import Curriculum, Metrics
from ...session.states import Position

Shares = Mapping[Name, Sequence[float]]
"""The chances of each source's levels."""


class Drawing:
    def __init__(self, settings: Settings, tasks: Sequence[Task]) -> None:
        weights: dict[Name, float] = {name: source.weight for name, source in settings.mix.items()} or {None: 1.0}
        self._size, self._order = settings.train.groups_per_step, Apportionment(weights)
        self.settings = {name: own for name, own in sources_of(settings).items() if weights[name]}
        self.curricula: dict[Name, Curriculum] = {}
        for name, own in self.settings.items():
            with naming(name):
                pool = [task for task in tasks if task.source_name == name]
                self.curricula[name] = Curriculum(pool, own.curriculum, settings.run.seed)
        self.window = max(own.curriculum.window for own in self.settings.values())
        self.round = -(-self._order.round // self._size)
        """Any run of this many steps draws from every source."""

    def sources(self, step: int) -> list[Name]:
        """The source of each of the step's groups."""
        return [self._order.at(place) for place in range((step - 1) * self._size, step * self._size)]

    def shares(self, at: Position, past: Metrics) -> Shares:
        return {name: own.shares(at.step, at.steps, metrics_of(past, name)) for name, own in self.curricula.items()}

    def task(self, name: Name, at: Position, shares: Shares) -> Task:
        return self.curricula[name].draw(shares[name], at.of(name).drawn)

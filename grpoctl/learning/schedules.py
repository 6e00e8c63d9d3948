"""What changes from step to step: the learning rate, beta, and which tasks come next. Steps count from 1."""

import math
import random
from functools import lru_cache

from ..core.seeds import derive_seed
from ..core.settings import GrpoSettings, TrainSettings


def learning_rate(settings: TrainSettings, step: int, steps: int) -> float:
    """Rises through the warm-up, then follows its curve. No step has the rate 0, which would waste its episodes."""
    assert settings.learning_rate is not None
    warmup = math.ceil(settings.warmup_ratio * steps)
    if step <= warmup:
        return settings.learning_rate * step / (warmup + 1)
    done = (step - 1 - warmup) / (steps - warmup)
    curves = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.learning_rate * curves[settings.lr_scheduler_type]


def beta(settings: GrpoSettings, step: int, steps: int) -> float:
    first = settings.beta or 0.0
    last = first if settings.beta_final is None else settings.beta_final
    return first + (last - first) * (step - 1) / max(steps - 1, 1)


def task_index(position: int, tasks: int, seed: int) -> int:
    """Which task stands at `position` in an endless order that shuffles each epoch anew."""
    epoch, place = divmod(position, tasks)
    return _shuffled(tasks, derive_seed(seed, "order", epoch))[place]


@lru_cache(maxsize=64)
def _shuffled(count: int, seed: int) -> list[int]:
    stream = random.Random(seed)
    return sorted(range(count), key=lambda _: stream.random())  # Python keeps random() stable, but not shuffle().

"""A policy that is only a skill, which learns from groups with signal. The rule of `history` was chosen on it."""

import math
import random
from collections import Counter
from dataclasses import dataclass

from grpoctl.core.settings import CurriculumSettings
from grpoctl.core.task import Task
from grpoctl.learning.curriculum import Curriculum
from grpoctl.learning.history import History, revisits, spreads

GROUP, GROUPS_PER_STEP, TASKS = 8, 4, 400


@dataclass(frozen=True)
class World:
    """A task is solved with the chance sigmoid(skill - hardness). Its kind sets that hardness, up to `noise`.

    The kinds that are learnt `apart` each have a skill of their own, and all of them must reach the goal.
    """

    kinds: tuple[float, ...]
    noise: float
    goal: float
    labelled: bool = False
    collected: bool = False
    apart: tuple[int, ...] = ()


FEW_IN_REACH = (-12, -12, -12, 1, 12, 12, 12, 12, 12, 12)
WORLDS = {
    "few in reach": World(FEW_IN_REACH, 1, 3),
    "few in reach, with scenarios": World(FEW_IN_REACH, 1, 3, labelled=True),
    "few in reach, after a collect": World(FEW_IN_REACH, 1, 3, collected=True),
    "a moving frontier, after a collect": World(tuple(range(-20, 30, 5)), 2, 12, collected=True),
    "all in reach": World((1,), 0.5, 3),
    "scenarios learnt one by one": World((-12, 0, 2, 4, *[20] * 6), 0.5, 3, labelled=True, apart=(1, 2, 3)),
}


def groups_to_learn(world, seed, steered, half_life=25, revisit=0.25):
    """How many groups are played until the skill reaches the goal. A task teaches less each time that it does."""
    stream, taught, skills = random.Random(seed), Counter(), Counter()
    kinds = [place % len(world.kinds) for place in range(TASKS)]
    tasks = [Task(str(place), scenario=str(kind) if world.labelled else None) for place, kind in enumerate(kinds)]
    hardness = {task.id: stream.gauss(world.kinds[kind], world.noise) for task, kind in zip(tasks, kinds, strict=True)}
    skill_of = {task.id: kind if kind in world.apart else None for task, kind in zip(tasks, kinds, strict=True)}
    uniform, drawn, history = Curriculum(tasks, CurriculumSettings(), seed), {}, History(tasks, GROUP, half_life)

    def play(ids):
        chances = [(name, 1 / (1 + math.exp(hardness[name] - skills[skill_of[name]]))) for name in ids]
        return spreads((name, [float(stream.random() < chance) for _ in range(GROUP)]) for name, chance in chances)

    def reached():
        if world.apart:
            return all(skills[kind] - world.kinds[kind] >= world.goal for kind in world.apart)
        return skills[None] >= world.goal

    if world.collected:
        history.add(play(hardness), trained=False)
    played = 0
    while not reached():
        ids = []
        for place in range(played, played + GROUPS_PER_STEP):
            steering = steered and history.knows_signal and not revisits(place, revisit)
            ids.append(((steering and history.draw(stream.getrandbits(60), ids)) or uniform.draw([1], drawn)).id)
        history.add(results := play(ids))
        played += GROUPS_PER_STEP
        for name, _, variance in results:
            taught[name] += variance > 0
            skills[skill_of[name]] += (2 if world.apart else 0.25) * math.sqrt(variance / max(taught[name], 1))
    return played

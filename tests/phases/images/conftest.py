import json
from pathlib import Path

import pytest
from tiny_vision import make_model, png

from grpoctl.registry.episodes import EpisodeStore
from grpoctl.registry.home import open_home


@pytest.fixture(scope="session")
def seeing_models(tmp_path_factory):
    root = tmp_path_factory.mktemp("seeing")
    return lambda family="idefics3": make_model(root, family)


@pytest.fixture
def pictures(write, seeing_models):
    """Options for six rows with one question, which differ only in their pictures."""
    for number in range(6):
        Path(f"{number}.png").write_bytes(png(number))
    write("rows.jsonl", "".join(json.dumps({"prompt": "What?", "image": f"{n}.png"}) + "\n" for n in range(6)))
    write("letters.py", "def score(completion):\n    return sum(map(ord, completion)) % 7\n")
    options = ["--model", seeing_models(), "--data", "rows.jsonl", "--reward", "letters.py:score"]
    return [*options, "--max-new-tokens", 4, "--num-generations", 3]


@pytest.fixture
def episodes(home):
    def episodes(run="run1", **which):
        with open_home() as opened:
            return EpisodeStore(opened, run).read(**which)

    return episodes

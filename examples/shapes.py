"""Draws a task that only the pictures can solve, and writes it as FOLDER/shapes.jsonl.

Each picture has one shape. Round ones pass inspection and the others do not, which the prompt never says. Half of each
split passes, so any policy that ignores the picture scores 0.5. With --shuffled, each answer goes with as many round
shapes as others: a control in which there is nothing to learn.
"""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 512
QUESTION = "Does this part pass inspection? Answer yes or no."
COLOURS = ("red", "green", "blue", "orange", "purple", "black", "teal", "brown")
GROUNDS = ("white", "ivory", "lightgrey", "lightcyan", "mistyrose")


def draw(round_one: bool, stream: random.Random) -> Image.Image:
    picture = Image.new("RGB", (SIDE, SIDE), stream.choice(GROUNDS))
    radius, colour = stream.randint(90, 180), stream.choice(COLOURS)
    centre = tuple(stream.randint(radius, SIDE - radius) for _ in "xy")
    if round_one:
        ImageDraw.Draw(picture).circle(centre, radius, colour)
    else:
        ImageDraw.Draw(picture).regular_polygon((centre, radius), stream.choice((3, 4)), stream.randrange(120), colour)
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sizes", type=int, nargs=3, default=(16, 4, 24), metavar=("TRAIN", "VAL", "TEST"))
    parser.add_argument("--shuffled", action="store_true")
    options, stream, rows = parser.parse_args(), random.Random(0), []
    options.folder.mkdir(parents=True, exist_ok=True)
    for split, size in zip(("train", "val", "test"), options.sizes, strict=True):
        for number in range(size):
            draw(number % 2 == 0, stream).save(options.folder / (name := f"{split}-{number}.png"))
            passes = (number // 2 if options.shuffled else number) % 2 == 0
            rows.append({"prompt": QUESTION, "image": name, "answer": "Yes." if passes else "No.", "split": split})
    (options.folder / "shapes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()

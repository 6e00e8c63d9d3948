"""What all plots share. Each is a figure of its own that ends as PNG bytes: nothing here touches pyplot."""

import io
import warnings
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, GREY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#8C8C8C"
COLOURS = (BLUE, ORANGE, GREEN, RED, "#CC79A7", "#56B4E9", "#000000")
FEW = 40
"""Up to this many steps or tasks are drawn one by one."""


def new_figure(title: str, width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), dpi=120, layout="constrained")
    figure.suptitle(short(title, int(width * 10)), parse_math=False)
    return figure


def style(axes: "Axes", title: str) -> None:
    axes.set_title(title, fontsize=10, loc="right")  # The top left is where an axis puts its power of ten.
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.set_axisbelow(True)
    axes.ticklabel_format(axis="y", scilimits=(-3, 5), useOffset=False)


def style_steps(axes: "Axes", title: str) -> None:
    style(axes, title)
    axes.set_xlabel("step")
    whole_ticks(axes)


def whole_ticks(axes: "Axes") -> None:
    from matplotlib.ticker import MaxNLocator

    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def legend(figure: "Figure", marks: Sequence["Artist"], labels: Sequence[str], columns: int) -> None:
    made = figure.legend(marks, labels, loc="outside lower center", ncols=columns, frameon=False)
    for text in made.get_texts():
        text.set_parse_math(False)


def note(axes: "Axes", text: str) -> None:
    axes.set_axis_off()
    axes.text(0.5, 0.5, text, color=GREY, ha="center", transform=axes.transAxes)


def short(name: str, limit: int = 36) -> str:
    """Cut a name to one printable line. The middle goes, since paths and checkpoints differ at their ends."""
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    return name if len(name) <= limit else f"{name[: limit // 2]}…{name[1 - limit // 2 :]}"


def png(figure: "Figure") -> bytes:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # A name in a script that the font lacks.
        FigureCanvasAgg(figure).print_figure(buffer, format="png", metadata={"Software": None})
    return buffer.getvalue()


def moving_average(values: Sequence[float], half: int, stride: int = 1) -> list[float]:
    """The mean of each `stride`th value with the `half` on either side of it."""
    return [fmean(values[max(0, at - half) : at + half + 1]) for at in range(0, len(values), stride)]

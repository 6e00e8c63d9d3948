"""How far a fast path lies from the plain one, and how far rounding alone may take it."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .checks import Case, Outcome

# Over 36 random layers, bf16 lay 0.027 and 0.038 from fp32, and fp16 0.002 and 0.005. A lost mask gave 1.0 and 1.4.
TOLERANCES = {
    "fp32": {"logprob_gap": 1e-3, "gradient_gap": 2e-3},
    "bf16": {"logprob_gap": 0.15, "gradient_gap": 0.2},
    "fp16": {"logprob_gap": 0.02, "gradient_gap": 0.05},
}


def logprob_gap(ours: Sequence[Tensor], plain: Sequence[Tensor]) -> float:
    """The mean difference a token, in the row where it is largest."""
    return float(torch.stack([(a.cpu() - b.cpu()).abs().mean() for a, b in zip(ours, plain, strict=True)]).max())


def relative_gap(ours: Mapping[str, Tensor], plain: Mapping[str, Tensor]) -> float:
    """The relative error over all layers, in the kind of weight where it is largest. Else the MLP's would hide q's."""
    squares: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2))
    for name, wanted in plain.items():
        squares[re.sub(r"\d+", "", name)] += torch.stack([(ours[name] - wanted).norm(), wanted.norm()]) ** 2
    errors, sizes = torch.stack(list(squares.values())).T
    return float((errors / sizes).sqrt().max())


def judged(case: Case, gaps: Mapping[str, float], remark: str = "") -> Outcome:
    """A problem if any gap is above its tolerance, or is not a number."""
    limits = TOLERANCES[case.dtype]
    detail = ", ".join(f"{name.replace('_', ' ')} {gap:.2g} (limit {limits[name]})" for name, gap in gaps.items())
    agree = all(gap <= limits[name] for name, gap in gaps.items())
    return Outcome("ok" if agree else "problem", f"{detail}; {remark}" if remark else detail, dict(gaps))

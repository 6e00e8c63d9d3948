"""Which checks a machine gets. Compiling is slow and time may run out, so what most runs depend on comes first."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf
from typing import Any

from .checks import Case, Check, Shape

TINY = Shape("tiny", 64, 128, 2, 4, num_key_value_heads=2, head_dim=16, vocab_size=512)
SMALL = Shape("0.6B", 1024, 3072, 28, 16)
LARGE = Shape("4B", 2560, 9728, 36, 32)
SHALLOW = replace(SMALL, name="0.6B/2-layer", num_hidden_layers=2)  # The same kernels, and far less to compile.


def machine_check(device: str) -> Check:
    return Check("machine", f"{__package__}.machine:describe", {"wanted": device})


def plan(device: str, usual: str) -> list[Check]:
    """The checks for a device whose default precision is `usual`."""
    small, shallow = (TINY, TINY) if device == "cpu" else (SMALL, SHALLOW)
    first, exact = Case(device, small, usual), Case(device, shallow, "fp32")
    others = [replace(first, dtype=dtype) for dtype in ("fp32", "bf16", "fp16") if dtype != usual]
    others.append(replace(first, quantised=True))
    cuda = device == "cuda"
    checks = [
        *_paths(first),
        _compiled_step(replace(first, shape=shallow)),
        _check("out of memory in sampling", "recovery:sampling", first),
        _check("out of memory in the update", "recovery:update", first),
        *_speed(first),
        _check("train with a lag", "runs:lagging", replace(first, shape=shallow), compiled=cuda),
        _check("resume", "runs:resuming", exact, lag=0),
        _check("resume with a lag", "runs:resuming", exact, lag=1),
        *(check for case in others for check in _paths(case)),
    ]
    if device == "cpu":
        return checks
    large = [replace(case, shape=LARGE) for case in (first, *others)]
    checks += [*_paths(large[0]), *_speed(large[0])]
    if cuda:
        checks += [_compiled_step(replace(case, shape=shallow)) for case in others]
        checks += _compiled_at_full_depth(first)
    checks.append(Check("a step, against the CPU's", f"{__package__}.machine:against_the_cpu", {"device": device}))
    checks += [check for case in large[1:] for check in _paths(case)]
    return [*checks, *(_compiled_at_full_depth(large[0]) if cuda else [])]


def _check(name: str, function: str, case: Case, **arguments: Any) -> Check:
    return Check(f"{case.name}: {name}", f"{__package__}.{function}", {"case": case, **arguments})


def _paths(case: Case) -> Iterator[Check]:
    yield _check("padded rows", "update:padded_rows", case)
    yield _check("prefix tree", "update:prefix_tree", case)
    yield _check("a group in micro-batches", "update:micro_batches", case)
    if case.device != "cpu":
        yield _check("chunked attention", "update:chunked_attention", case)
    if case.device == "cuda":
        yield _check("FlexAttention", "update:flex_attention", case)
    yield _check("gradient checkpointing", "update:checkpointing", case)
    yield _check("learning", "update:learning", case)
    yield _check("row sampler", "sampling:plain_step", case, trees=False)
    yield _check("tree sampler", "sampling:plain_step", case, trees=True)


def _compiled_step(case: Case) -> Check:
    return _check("compiled step", "sampling:compiled_step", case)


def _speed(case: Case) -> Iterator[Check]:
    yield _check("TRL", "with_trl:speed", case)
    yield _check("train", "runs:speed", case, compiled=False)


def _compiled_at_full_depth(case: Case) -> Iterator[Check]:
    """Compiling every layer may rightly take all the time that is left."""
    yield replace(_check("train, compiled", "runs:speed", case, compiled=True), seconds=inf)
    yield replace(_check("out of memory, compiled", "recovery:sampling", case, compiled=True), seconds=inf)

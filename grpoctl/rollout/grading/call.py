"""One reward function: what its signature asks for, and calling it. This runs in the worker process."""

import asyncio
import functools
import inspect
import json
import math
import numbers
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from inspect import Parameter
from types import SimpleNamespace
from typing import Any

from pydantic import ValidationError

from ...core.env import Context
from ...core.errors import UsageError, unknown
from ...core.messages import unmarked
from ...inputs.tools.snapshots import stand_in

SUPPLIED = frozenset(
    {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra", "run_context"}
)
VERL = ("data_source", "ground_truth", "extra_info")
"""The columns that verl gives beside `solution_str`. A function of a batch takes each with an `s`."""

ENVIRONMENTS = "environments"
"""Given only where the environment is a class written for TRL. Elsewhere it may be a column."""

_REPLIES = frozenset({"completion", "completions", "completion_ids", ENVIRONMENTS})
_VERL_REPLIES = frozenset({"solution_str", "solution_strs"})


@dataclass(frozen=True)
class Needs:
    """What a function asks for. A `single` one takes one completion, and plain values in place of lists."""

    single: bool
    required: list[str]
    optional: list[str]
    any_column: bool
    is_async: bool = False
    verl: bool = False
    checked: list[str] = field(default_factory=list)
    """The columns that its `check_row` reads."""


@dataclass(frozen=True)
class Request:
    """Episodes of one task. Each completion is its messages; a prompt is a string or messages."""

    name: str
    prompts: list[Any]
    completions: list[list[dict[str, Any]]]
    completion_ids: list[list[int]]
    columns: dict[str, Any]
    trainer_state: dict[str, Any]
    environments: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Score:
    """What one function made of one episode."""

    value: float | None = None
    error: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)


class RewardCall:
    def __init__(self, name: str, found: Callable[..., Any], args: Mapping[str, Any], context: Context) -> None:
        self.name, self.context = name, context
        _check_args(name, found, args)
        self.function, self.args = (_make(name, found, args), {}) if _is_factory(found) else (found, dict(args))
        self.parameters = _parameters(self.function)
        signature = inspect.signature(self.function).parameters.values()
        self.any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature)
        verl = _VERL_REPLIES & self.parameters.keys() and not _REPLIES & self.parameters.keys()
        self.needs = replace(self._verl_needs() if verl else self._needs(), is_async=_is_async(self.function))
        module = getattr(self.function, "__module__", None) or ""
        # Whatever the prompt is, ours need a message to know its thinking, and TRL's index into message lists.
        self.built_in = module.startswith("grpoctl.rewards.")
        self.always_messages = self.built_in or module.startswith("trl.")

    def _needs(self) -> Needs:
        single = "completion" in self.parameters and "completions" not in self.parameters
        if not (self.any_keyword or _REPLIES & self.parameters.keys()):
            raise UsageError(
                f"The reward {self.name} never sees the reply. "
                "Give it a parameter named `completions` (a list), `completion` (one string) or verl's `solution_str`."
            )
        given = SUPPLIED | self.args.keys() | ({"prompt", "completion"} if single else set())
        columns = [p for name, p in self.parameters.items() if name not in given]
        required = [p.name for p in columns if p.default is p.empty]
        optional = [p.name for p in columns if p.default is not p.empty]
        required += getattr(self.function, "required_columns", ())
        checked = list(getattr(self.function, "checked_columns", ()))
        return Needs(single, required, optional, self.any_keyword, checked=checked)

    def _verl_needs(self) -> Needs:
        """What a function with verl's signature asks for. As in verl, no column replaces an option's default."""
        given = SUPPLIED | _VERL_REPLIES | self.args.keys()
        named = [name for name, p in self.parameters.items() if name not in given and p.default is p.empty]
        required = [name[:-1] if name in [f"{column}s" for column in VERL] else name for name in named]
        return Needs("solution_str" in self.parameters, required, list(VERL), any_column=False, verl=True)

    def __call__(self, request: Request, runner: asyncio.Runner) -> list[Score]:
        log = _Log(len(request.completions))
        result = self._begin(request, log)
        return self._scores(runner.run(_wait(result)) if inspect.isawaitable(result) else result, log)

    def fault(self, row: Mapping[str, Any]) -> str | None:
        """Why the function's `check_row` refuses the row, if it does."""
        try:
            self.function.check_row(row)  # type: ignore[attr-defined]
        except Exception as error:
            return _reason(error)
        return None

    async def awaited(self, request: Request) -> list[Score]:
        log = _Log(len(request.completions))
        return self._scores(await self._begin(request, log), log)

    def _begin(self, request: Request, log: "_Log") -> Any:
        keywords = self._keywords(request, log)
        ordered = [keywords.pop(n, p.default) for n, p in self.parameters.items() if p.kind is p.POSITIONAL_ONLY]
        return self.function(*ordered, **keywords)

    def _scores(self, result: Any, log: "_Log") -> list[Score]:
        count, result = log.count, _plain(result)
        if log.missed:
            return [Score(error=f"The reward {self.name} went on after it failed to read {log.missed[0]}.")] * count
        values = [result] if self.needs.single else result
        if not isinstance(values, list | tuple):
            wrong = f"{result!r:.80}, not a list of {count} values"
        elif len(values) != count:
            wrong = f"{len(values)} values for {count} completions"
        else:
            return [self._score(_plain(value), log, index) for index, value in enumerate(values)]
        return [Score(error=f"The reward {self.name} returned {wrong}.")] * count

    def _keywords(self, request: Request, log: "_Log") -> dict[str, Any]:
        state = SimpleNamespace(**request.trainer_state)
        keywords = self._trl_keywords(request) | {"trainer_state": state, "log_metric": log.metric}
        keywords |= {"log_extra": log.extra, **self.args}
        if request.environments:
            keywords[ENVIRONMENTS] = [stand_in(state, log.missed) for state in request.environments]
        if "run_context" in self.parameters:
            keywords["run_context"] = self.context
        keywords = {name: value for name, value in keywords.items() if self.needs.any_column or name in self.parameters}
        return self._verl_keywords(request) | keywords if self.needs.verl else keywords

    def _trl_keywords(self, request: Request) -> dict[str, Any]:
        if self.needs.single:
            return request.columns | {
                "prompt": request.prompts[0],
                "completion": _last_reply(request.completions[0]),
                "completion_ids": request.completion_ids[0],
            }
        as_text = isinstance(request.prompts[0], str) and not self.always_messages
        messages = request.completions if self.built_in else [list(map(unmarked, c)) for c in request.completions]
        return {name: [value] * len(request.prompts) for name, value in request.columns.items()} | {
            "prompts": request.prompts,
            "completions": [_last_reply(c) for c in messages] if as_text else messages,
            "completion_ids": request.completion_ids,
        }

    def _verl_keywords(self, request: Request) -> dict[str, Any]:
        """The arguments of a verl function. Its solution is all that follows the prompt, with tools' results."""
        lists = {name: [request.columns[name]] * len(request.completions) for name in VERL}
        lists["solution_str"] = ["\n".join(message["content"] for message in c) for c in request.completions]
        keywords = dict((name, v[0]) if self.needs.single else (f"{name}s", v) for name, v in lists.items())
        return {name: value for name, value in keywords.items() if self.any_keyword or name in self.parameters}

    def _score(self, returned: object, log: "_Log", index: int) -> Score:
        """Read a returned value. In a dict, `score` is the value, other numbers are parts, and the rest is kept."""
        entries = dict(returned) if isinstance(returned, Mapping) else {"score": returned}
        if "score" not in entries:
            return Score(error=f"The reward {self.name} returned {returned!r:.80}, a dict without 'score'.")
        further = {str(name): _plain(item) for name, item in entries.items()}
        if (value := further.pop("score")) is not None and not _finite(value):
            return Score(error=f"The reward {self.name} returned {returned!r:.80}, not a finite number or None.")
        metrics = {name: sum(values) / len(values) for name, values in log.metrics.items()}
        metrics |= {name: float(item) for name, item in further.items() if _finite(item)}
        extras = {name: values[index] for name, values in log.extras.items() if len(values) == log.count}
        extras |= {name: item for name, item in further.items() if not _finite(item)}
        return Score(None if value is None else float(value), None, metrics, extras and _storable(extras))


@dataclass
class _Log:
    count: int
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    missed: list[str] = field(default_factory=list)

    def metric(self, name: str, value: float) -> None:
        if math.isfinite(value):
            self.metrics.setdefault(str(name), []).append(float(value))

    def extra(self, column: str, values: Any) -> None:
        values = _plain(values)
        self.extras.setdefault(str(column), []).extend(values if isinstance(values, list | tuple) else [values])


def _parameters(function: Callable[..., Any]) -> dict[str, Parameter]:
    parameters = inspect.signature(function).parameters
    return {name: p for name, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def _is_async(function: Callable[..., Any]) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _finite(value: object) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def _is_factory(found: Callable[..., Any]) -> bool:
    named_so = getattr(found, "__name__", "").startswith(("get_", "make_"))
    scores = (_REPLIES | _VERL_REPLIES) & _parameters(found).keys()
    return isinstance(found, type) or (named_so and not scores)


def _check_args(name: str, found: Callable[..., Any], args: Mapping[str, Any]) -> None:
    try:
        known = _parameters(found).keys() - SUPPLIED - _REPLIES - _VERL_REPLIES
    except ValueError as error:  # Some functions written in C have no signature.
        raise UsageError(f"The reward {name} has no signature. Wrap it in a Python function.") from error
    for key in args.keys() - known:
        raise UsageError(f"--reward-arg {name}.{key}: {unknown('argument', key, known)}")


def _make(name: str, factory: Callable[..., Any], args: Mapping[str, Any]) -> Callable[..., Any]:
    for key, parameter in _parameters(factory).items():
        if parameter.default is parameter.empty and key not in args:
            raise UsageError(f"The reward {name} needs --reward-arg {name}.{key}=VALUE")
    try:
        function: Callable[..., Any] = factory(**args)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"The reward {name} could not be set up: {_reason(error)}. Check --reward-arg.") from error
    if not callable(function):
        raise UsageError(f"{name} made {function!r:.80}, which cannot be called with `completions`.")
    return function


def _reason(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return ": ".join([*map(str, first["loc"][:1]), first["msg"].removeprefix("Value error, ")])
    return str(error).rstrip(".") or type(error).__name__


def _last_reply(messages: Sequence[Mapping[str, Any]]) -> str:
    return next((str(message["content"]) for message in reversed(messages) if message["role"] == "assistant"), "")


def _storable(extras: dict[str, Any]) -> Any:
    """The value with NaN and infinity as text, since SQLite's JSON functions refuse them."""
    return json.loads(json.dumps(extras, default=str), parse_constant=str)


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


async def _wait(result: Awaitable[Any]) -> Any:
    return await result

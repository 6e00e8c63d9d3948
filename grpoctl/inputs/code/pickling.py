"""Live functions and classes on their way to another process of the same run. These bytes are never stored."""

import functools
import io
import sys
from types import FunctionType
from typing import Any

import cloudpickle

from .user_code import is_library

_CACHED = type(functools.cache(len))


def pickled(value: Any) -> bytes:
    """Pickle, with the user's code by value: another process may fail to import it, or run a script by doing so."""
    with io.BytesIO() as file:
        pickler = _Pickler(file)
        try:
            pickler.dump(value)
        finally:
            for module in pickler.registered:
                cloudpickle.unregister_pickle_by_value(module)
        return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.registered: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _CACHED | FunctionType | type) and not is_library(name := value.__module__):
            if isinstance(value, _CACHED):  # cloudpickle would look for it in the other process's `__main__`.
                return _cached, (value.__wrapped__, value.cache_parameters())
            if name in sys.modules and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self.registered.append(sys.modules[name])
        return super().reducer_override(value)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)

"""What OpenAI's two APIs share: errors, the list of models, and some fields."""

from collections.abc import Sequence
from typing import Literal

from ..request import Exhausted, Refused
from .reading import STRICT, Fields, Json, Word, tool
from .writing import B, Dialect

BOOKKEEPING = (
    "metadata",
    "user",
    "safety_identifier",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
)
CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint")
STORE = {"store": "no reply can be fetched again by its id"}
VERBOSITY = {"verbosity": "only the prompt can ask this model for a shorter or longer reply"}
DETAIL = {"detail": "the model's own processor sizes every image"}

Choice = Literal["auto", "none", "required"]


class Function(Fields):
    name: Word
    description: str = ""
    parameters: Json = {}  # noqa: RUF012  (Pydantic copies it.)

    harmless = CACHE_MARKS
    unmet = STRICT

    def tool(self) -> Json:
        return tool(self.name, self.description, self.parameters)


class PlainText(Fields):
    """The only format of a reply."""

    type: Literal["text"]


def thinking(effort: str | None) -> Json:
    """The chat template's arguments for a reasoning effort."""
    if effort is None:
        return {}
    return {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}


class OpenAI(Dialect[B]):
    @staticmethod
    def error(refused: Refused) -> Json:
        message, code = str(refused), "invalid_api_key" if refused.status == 401 else None
        if isinstance(refused, Exhausted):
            code = "context_length_exceeded"
            # LiteLLM knows an overflow by the first words, and LangChain by the code, which it seeks in the message.
            message = f"This model's maximum context length is reached ({code}). {message}"
        kind = "server_error" if refused.status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": refused.param, "code": code}}

    @staticmethod
    def models(names: Sequence[str]) -> Json:
        data = [{"id": name, "object": "model", "created": 0, "owned_by": "grpoctl"} for name in names]
        return {"object": "list", "data": data}

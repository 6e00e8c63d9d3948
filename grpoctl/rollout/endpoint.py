"""An OpenAI-compatible endpoint, through the official client. The key never leaves this file."""

import json
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from ..core.errors import UsageError
from ..core.scrubbing import remember, scrubbed_error
from ..core.settings import ApiSettings

PREFIX = "openai:"
OPENAI = "https://api.openai.com/v1"
OVERFLOWS = ("context_length_exceeded", "maximum context length", "context window", "context size")


class EndpointError(Exception):
    """A request failed, also after its retries."""


class ContextOverflow(EndpointError):
    """The messages are too long for the model."""


def api_model(policy: str | None) -> str | None:
    """The MODEL of `openai:MODEL`, and None for any other policy."""
    if policy == PREFIX:
        raise UsageError(f"{PREFIX} needs a model, as in {PREFIX}MODEL.")
    return policy.removeprefix(PREFIX) if policy and policy.startswith(PREFIX) else None


def full_url(url: str | None) -> str:
    return url or os.environ.get("OPENAI_BASE_URL") or OPENAI


def check_endpoint(url: str | None, key_variable: str | None) -> None:
    """Refuse settings that could hold a key, since they are stored. The messages do not repeat them either."""
    try:
        parts = urlsplit(url or "http://unset")
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
        raise UsageError("An endpoint is a URL like http://HOST:PORT/v1, with no user or query. Its key is a variable.")
    if key_variable and not (key_variable.isidentifier() and (key_variable.isupper() or key_variable in os.environ)):
        raise UsageError("key_variable takes the name of an environment variable, such as OPENAI_API_KEY, not a key.")


class Endpoint:
    """A thread-safe chat client, which retries 429s, 5xx and time-outs, and heeds Retry-After."""

    def __init__(self, model: str, settings: ApiSettings) -> None:
        import openai

        self.model, self._settings = model, settings
        self._key = os.environ.get(settings.key_variable, "").strip()
        if not self._key and full_url(settings.base_url) == OPENAI:
            raise UsageError(f"{model} needs a key in ${settings.key_variable}, or another endpoint: --base-url URL")
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError(f"${settings.key_variable} holds characters that no key has. Copy the key again.")
        self._client = openai.OpenAI(
            api_key=self._key or "none",
            base_url=settings.base_url,
            max_retries=settings.retries,
            timeout=settings.timeout,
        )
        self._slots = threading.Semaphore(settings.max_concurrency)
        remember(self._key)
        self.url = scrubbed_error(self._hidden(str(self._client.base_url)))

    def close(self) -> None:
        self._client.close()

    def chat(self, messages: Sequence[Mapping[str, Any]], **fields: Any) -> dict[str, Any]:
        """The first choice, as the JSON that was sent. A field that is None is left out."""
        import openai

        body = {key: value for key, value in (fields | self._settings.extra_body).items() if value is not None}
        sent: Any = messages
        try:
            with self._slots:
                response = self._client.chat.completions.with_raw_response.create(
                    model=self.model, messages=sent, extra_body=body
                )
        except (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError) as error:
            cure = f"Check the model's name, the URL and ${self._settings.key_variable}."
            raise UsageError(f"{self.url} refuses {self.model}: {self._quoted(error):.300}\n{cure}") from None
        except openai.OpenAIError as error:  # Not chained: a server may quote the key, and tracebacks are stored.
            text = self._quoted(error)
            refusal = f"{error.code} {text}".lower() if isinstance(error, openai.BadRequestError) else ""
            overflow = any(sign in refusal for sign in OVERFLOWS)
            raise (ContextOverflow if overflow else EndpointError)(f"{self.model} at {self.url}: {text:.500}") from None
        return _first_choice(self._hidden(response.text), self.url)

    def _quoted(self, error: Exception) -> str:
        """The error's text without secrets. Scrub before cutting it short, which could leave a part of one."""
        return scrubbed_error(self._hidden(str(error)))

    def _hidden(self, text: str) -> str:
        # Servers without authentication are given keys like "x", which ordinary text holds too.
        return text.replace(self._key, "<key>") if len(self._key) >= 8 else text


def _first_choice(text: str, url: str) -> dict[str, Any]:
    try:
        choice: dict[str, Any] = json.loads(text)["choices"][0]
        if isinstance(choice["message"].get("content") or "", str):
            return choice
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise EndpointError(f"{url} did not answer with a chat completion: {text!r:.300}")

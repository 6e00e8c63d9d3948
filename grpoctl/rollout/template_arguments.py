"""Checking the variables that are given to a chat template, which itself ignores any that it does not know."""

import inspect
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from jinja2 import Environment, TemplateSyntaxError

from ..core.errors import UsageError
from ..core.messages import TEMPLATE_ARGS
from ..core.progress import log


class TemplateArguments:
    """A run's arguments, below those of each prompt."""

    def __init__(self, tokenizer: Any, given: Mapping[str, Any]) -> None:
        self._tokenizer, self._given = tokenizer, given
        self._checked: set[str] = set()
        self._check(given, "--template-arg")

    def under(self, own: object) -> dict[str, Any]:
        """The arguments of a prompt that has `own`. A null is no argument: tables pad their rows with them."""
        if not isinstance(own, Mapping | None):
            raise UsageError(
                f'{TEMPLATE_ARGS} must be an object, such as {{"enable_thinking": false}}, not {own!r:.100}.'
            )
        own = {key: value for key, value in (own or {}).items() if value is not None}
        self._check(own, f"A prompt's {TEMPLATE_ARGS}")
        return {**self._given, **own}

    def _check(self, arguments: Mapping[str, Any], source: str) -> None:
        for key in sorted(arguments.keys() - self._checked):
            parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters
            if key in (*parameters, "self", "messages", "conversations"):
                raise UsageError(f"{source} cannot set {key!r}, which is apply_chat_template's own. Remove it.")
            if key not in self._names:
                log.warning(f"{source} sets {key!r}, which the chat template never reads, so it has no effect.")
            self._checked.add(key)

    @cached_property
    def _names(self) -> set[str]:
        """The names in a template, from the lexer, since only transformers can parse the tags that it adds."""
        template = self._tokenizer.chat_template
        texts = template.values() if isinstance(template, Mapping) else [template]
        try:
            return {value for text in texts for _, kind, value in Environment().lex(text) if kind == "name"}
        except TemplateSyntaxError as error:
            raise UsageError(f"The chat template does not render: {error}") from error

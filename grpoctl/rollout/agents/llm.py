"""What an agent's function is told."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ...sandbox.base import Sandbox

MODEL = "policy"


@dataclass(frozen=True)
class LLM:
    """Where an agent finds the policy, for one episode.

    `base_url` ends in `/v1` and is for OpenAI's clients, and `anthropic_base_url` is for Anthropic's. `api_key` names
    the episode. `open_sandbox(image=None, workdir=None, libraries=())` is `grpoctl.open_sandbox` with the run's
    settings, and what it opens is closed when the episode ends.
    """

    base_url: str
    anthropic_base_url: str
    api_key: str = field(repr=False)
    open_sandbox: Callable[..., Sandbox] = field(repr=False)
    model: str = MODEL

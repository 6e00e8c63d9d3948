"""Ollama's Modelfile. Its template is in Go's language, so it is read off what the model's Jinja template renders."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ....core.errors import UsageError
from ....core.messages import Message
from ....core.progress import log
from ....core.settings import RolloutSettings

Render = Callable[[Sequence[Message]], str]
"""A conversation as the policy is shown it, up to where its reply begins."""

MARK = "\ufdd3"  # Stands in for each message's text. `Chat` gives the noncharacters before it meanings of its own.


@dataclass(frozen=True)
class Frame:
    """The text that a chat template puts around messages. `system` is that before and after a system message."""

    opening: str
    system: tuple[str, str] | None
    before_reply: str
    after_reply: str
    cue: str

    def go_template(self) -> str:
        opening = _text(self.opening)
        if self.system:
            system = "{{ .System }}".join(map(_text, self.system))
            opening = f"{{{{ if .System }}}}{system}{{{{ else }}}}{opening}{{{{ end }}}}"
        else:  # Or Ollama would drop it in silence.
            opening += "{{ if .System }}{{ .System }}\n\n{{ end }}"
        return (
            opening + "{{ range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
            '{{ if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}' + _text(self.after_reply) + "{{ end }}"
            '{{ else if ne .Role "system" }}{{ .Content }}{{ if $last }}' + _text(self.cue) + "{{ else }}"
            + _text(self.before_reply) + "{{ end }}{{ end }}{{ end }}"
        )  # fmt: skip


def frame_of(render: Render, prefill: str = "") -> Frame | None:
    """None if the template does not show each message once, as it is."""
    system, user, reply = (Message(role, MARK) for role in ("system", "user", "assistant"))
    single, longer = (render(messages).split(MARK) for messages in ([user], [user, reply, user]))
    if (len(single), len(longer)) != (2, 4):
        return None
    try:
        around = render([system, user]).split(MARK)
    except UsageError:
        around = []
    frame = Frame(single[0], (around[0], around[1]) if len(around) == 3 else None, longer[1], longer[2], single[1])
    head = [frame.opening] if frame.system is None else list(frame.system)
    turns = [*([system] if frame.system else []), user, reply, user, reply, user]
    if render(turns) != MARK.join([*head, *[frame.before_reply, frame.after_reply] * 2, frame.cue]):
        log.warning("The Modelfile's template is exact for a first reply, but differs from the model's in later turns.")
    # Ollama's replies lack the prefill, also when they come back as history.
    return replace(frame, before_reply=frame.before_reply + prefill, cue=frame.cue + prefill)


def modelfile(
    model: str, frame: Frame | None, stops: Sequence[str], rollout: RolloutSettings, temperature: float
) -> str:
    """Every sampling setting is written, since Ollama's defaults penalise repeats and cut the distribution."""
    lines = [f"FROM ./{model}"]
    if frame:
        lines.append(f'TEMPLATE """{frame.go_template()}"""')
    else:
        log.warning("The Modelfile has no template, as the model's cannot be put in Go's form. Ollama will choose one.")
    texts = [*([("SYSTEM", rollout.system)] if rollout.system else []), *(("PARAMETER stop", stop) for stop in stops)]
    for command, text in texts:
        if '"""' in text or not re.sub(r"[\t\r\n]", "", text).isprintable():
            log.warning(f"The Modelfile lacks {command} {text!r:.60}, which its syntax cannot hold.")
        else:
            lines.append(f'{command} """{text}"""')
    numbers = {"temperature": temperature, "top_k": rollout.top_k, "top_p": rollout.top_p, "min_p": rollout.min_p}
    numbers |= {"repeat_penalty": 1} | ({"num_ctx": rollout.max_context} if rollout.max_context else {})
    return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in numbers.items()), ""])


def _text(text: str) -> str:
    """Escape text with braces, which are Go's, quotes, which are the Modelfile's, or what does not print."""
    if not re.search(r'[{"]', text) and text.replace("\n", "").isprintable():
        return text
    escaped = (json.dumps(char, ensure_ascii=not char.isprintable() and char <= "\uffff")[1:-1] for char in text)
    return '{{ "' + "".join(escaped) + '" }}'

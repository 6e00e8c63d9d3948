"""Making the GGUF file and its Modelfile, and checking the file against the trained policy."""

import json
import re
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ....core.errors import RunError, UsageError
from ....core.layers import parse
from ....core.messages import Message, with_system
from ....core.progress import log
from ....core.settings import RolloutSettings, Settings
from ....models.base import Base
from ....models.merging import Trained, gap
from ....models.network import Row
from ....rollout.chat import Chat
from ....session.weights import open_chat
from ..bundle import Weights, title_of
from .llama_cpp import LlamaCpp
from .modelfile import frame_of, modelfile
from .server import Refused, Server, running

MEASURED_TOKENS = 1024  # Each takes a request.
FAR = 0.1  # As for a sampler's server.
PROBE = Message("user", "Zoë's 1234.5 km:\n\n    f(x) = {'a': 7}  # Why?")


def write_gguf(tools: LlamaCpp, quantisation: str, weights: Weights, rows: Sequence[Row], folder: Path) -> Weights:
    """Write both files into `folder`. `rows` are contexts that the policy played."""
    settings = parse(run.settings) if (run := weights.source.run) else Settings()
    trained, name = Trained(weights.model, weights.folder), re.sub(r"[^\w.-]+", "-", title_of(weights))
    _check_text_only(trained.base)
    chat = open_chat(trained.base, settings.rollout)
    rows = _shortened(rows or trained.probe())
    file, wanted = folder / f"{name}-{quantisation}.gguf", trained.logprobs(rows)
    log.info(f"Converting with {tools.converter}.")
    with tempfile.TemporaryDirectory(dir=folder) as whole:
        tools.convert(_whole_model(trained, weights, Path(whole)), weights.model.dtype, quantisation, name, file)
    log.info(f"Measuring {file.name} with {tools.server}.")
    with running(tools.server, file, max(len(ids) for ids, _ in rows) + 64, torch.get_num_threads()) as server:
        found = [server.logprob(ids[:place], ids[place]) for ids, places in rows for place in places]
        _check_prompt(server, chat, settings.rollout)
        stops = {chat.tokenizer.decode([token]): token for token in sorted(chat.stop_ids)}
        if missed := [text for text, token in stops.items() if not server.stops_at(rows[0][0][:1], token)]:
            log.warning(f"llama.cpp does not end a reply at {' or '.join(missed)}, as the policy does. Give it `stop`.")
        added = chat.tokenizer.decode(server.ids(""))  # Ollama adds that too, so it must not be in the template.
    if not (known := [index for index, logprob in enumerate(found) if logprob is not None]):
        raise RunError(f"{tools.server} gave no log-probs, so the file cannot be checked. Update llama.cpp.")
    measured = gap(torch.tensor([found[index] for index in known]), wanted[known])
    if measured["mean"] > FAR:
        log.warning(f"{file.name} is far from the trained policy. Try more bits, such as --gguf Q8_0 or --gguf F16.")
    envs = [settings.env, *(source.env for source in settings.mix.values())]
    if any(env.has_tools or env.agent or env.agent_command for env in envs):
        log.warning("The Modelfile's template shows no tools. For tool calls, use llama-server.")
    stop = [*stops, *settings.rollout.stop]
    frame = frame_of(lambda messages: chat.opening(messages).text.removeprefix(added), chat.opening([PROBE]).prefill)
    text = modelfile(file.name, frame, stop, settings.rollout, settings.eval.temperature)
    (folder / "Modelfile").write_text(text, encoding="utf-8")
    about = {"file": file.name, "quantisation": quantisation, "bytes": file.stat().st_size}
    about |= {"stop": stop, "command": _command(file.name, settings)}
    return replace(weights, folder=folder, gap=measured, gguf=about)


def _check_text_only(base: Base) -> None:
    """The converter drops a vision tower in silence. That loses nothing of a policy that grpoctl shows no images."""
    if base.has_vision_tower:
        raise UsageError(
            f"{base.name} takes images, and --gguf would write only its language model. Use --merged. "
            "From that folder, llama.cpp's converter can also write some models' vision towers, with --mmproj."
        )
    if hasattr(base.config, "vision_config"):
        log.warning(f"The file will hold only the language model of {base.name}, and so will take no images.")


def _command(file: str, settings: Settings) -> str:
    """How to serve the file so that it samples as the policy did in its test. llama.cpp's defaults would not."""
    rollout = settings.rollout
    options = {"--model": file, "--temp": settings.eval.temperature, "--top-k": rollout.top_k}
    options |= {"--top-p": rollout.top_p, "--min-p": rollout.min_p}
    if rollout.chat_template_kwargs:
        options["--chat-template-kwargs"] = json.dumps(rollout.chat_template_kwargs)
    return shlex.join(["llama-server", *(str(word) for option in options.items() for word in option)])


def _shortened(rows: Sequence[Row]) -> list[Row]:
    """Each context up to the end of its share of the tokens that are measured."""
    rows = rows[:MEASURED_TOKENS]
    kept = [(ids, places[: MEASURED_TOKENS // len(rows)]) for ids, places in rows]
    return [(ids[: places[-1] + 1], places) for ids, places in kept]


def _whole_model(trained: Trained, weights: Weights, scratch: Path) -> Path:
    if not weights.source.adapter_config:
        return weights.folder
    trained.save_merged(scratch)
    # transformers no longer saves SentencePiece's own file, which the converter needs for some models.
    pieces = Path(getattr(trained.base.tokenizer, "vocab_file", None) or "")
    if pieces.name == "tokenizer.model" and pieces.is_file():
        shutil.copyfile(pieces, scratch / pieces.name)
    return scratch


def _check_prompt(server: Server, chat: Chat, rollout: RolloutSettings) -> None:
    """llama.cpp has a Jinja and a tokenizer of its own, and the log-probs went round both."""
    messages = with_system([PROBE], rollout.system)
    wanted = chat.opening(messages, prefill=False).ids
    try:
        found = server.ids(server.prompt([message.to_dict() for message in messages], rollout.chat_template_kwargs))
    except Refused as error:
        log.warning(f"llama.cpp cannot use the chat template. {error}")
        return
    if found != wanted:
        same = next((n for n, pair in enumerate(zip(found, wanted, strict=False)) if pair[0] != pair[1]), -1)
        theirs, ours = (chat.tokenizer.convert_ids_to_tokens(ids[same:][:4]) for ids in (found, wanted))
        log.warning(
            f"llama.cpp turns a chat into other tokens than the policy was trained on, such as {theirs} for {ours}. "
            "The gap does not include that."
        )

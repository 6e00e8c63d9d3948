"""The options that several commands share, each spelt once and mapped to its setting."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from ..core.errors import UsageError

Json = Annotated[bool, typer.Option("--json", help="Print one JSON value on stdout.")]


@dataclass(frozen=True)
class Shared:
    """`key` is the setting. One that ends in a dot takes KEY=VALUE pairs, whose keys go after it."""

    key: str
    type: Any
    metavar: str
    help: str


ENVIRONMENT = {
    "--env": Shared("env.name", str, "NAME|FILE.py:CLASS", "The environment."),
    "--env-arg": Shared("env.args.", list[str], "KEY=VALUE", "An argument of the environment."),
    "--data": Shared("data.path", str, "FILE", "A file of prompts, or a Hub data set. Implies --env prompts."),
    "--eval-data": Shared("data.eval_path", str, "FILE", "A file that is the val split."),
    "--prompt": Shared("data.prompt", str, "COLUMN|TEMPLATE", "The prompt's column, or text with {column} places."),
    "--answer": Shared("data.answer", str, "COLUMN", "The reference, which rewards get as `answer`. May be dotted."),
    "--holdout": Shared("data.holdout", float, "SHARE", "Held out for val, and again for test. 0 evaluates nothing."),
    "--reward": Shared("reward.functions", list[str], "NAME|FILE.py:FUNCTION[@WEIGHT]", "A reward. Repeatable."),
    "--reward-arg": Shared("reward.args.", list[str], "NAME.KEY=VALUE", "An argument of a reward."),
    "--judge": Shared("judge.model", str, "MODEL", "A model at an OpenAI-compatible endpoint that scores episodes."),
    "--base-url": Shared("api.base_url", str, "URL", "The endpoint of a judge, a teacher or an openai:MODEL policy."),
    "--sandbox": Shared("sandbox.kind", str, "KIND", "bubblewrap, docker, podman, kubernetes, or none (unconfined)."),
}
MODEL = {
    "--model": Shared("model.name", str, "ID|DIR", "The base model."),
    "--adapter": Shared("model.adapter", str, "REF", "A run, RUN@STEP, a PEFT folder or a Hub id to start from."),
    "--chat-template": Shared("model.chat_template", str, "FILE", "Replaces the model's chat template."),
    "--load-in-4bit": Shared("model.load_in_4bit", bool, "", "Quantise the base to NF4 (QLoRA)."),
    "--loader": Shared("model.loader", str, "transformers|unsloth", "What loads the weights."),
    "--trust-remote-code": Shared("model.trust_remote_code", bool, "", "Run code that comes with the model."),
}
PROMPTING = {
    "--system": Shared("rollout.system", str, "TEXT", "A system message for every prompt."),
    "--template-arg": Shared("rollout.chat_template_kwargs.", list[str], "KEY=VALUE", "For the chat template."),
    "--prefill": Shared("rollout.prefill", str, "TEXT", "The start of each reply, which carries no loss."),
    "--stop": Shared("rollout.stop", list[str], "TEXT", "A string that ends a reply. Repeatable."),
}
PLAYING = {
    **PROMPTING,
    "--policy": Shared("rollout.policy", str, "POLICY", "expert, noop, FILE.py:FUNCTION or openai:MODEL."),
    "--split": Shared("rollout.split", str, "train|val|test", "The split to play."),
    "--seeds": Shared("rollout.seeds", str, "START:STOP[:STEP]|A,B", "Pick tasks by seed. The stop is excluded."),
    "--task-ids": Shared("rollout.task_ids", str, "A,B", "Pick tasks by id."),
    "--num-generations": Shared("rollout.num_generations", int, "N", "Episodes for each task."),
    "--max-turns": Shared("rollout.max_turns", int, "N", "Replies in an episode."),
    "--max-new-tokens": Shared("rollout.max_new_tokens", int, "N", "Tokens in a reply."),
    "--temperature": Shared("rollout.temperature", float, "T", "0 is greedy."),
    "--max-concurrency": Shared("rollout.max_concurrency", int, "N", "Episodes in play at once."),
    "--sampler": Shared("sampler.kind", str, "local|vllm|sglang", "What samples the model's replies."),
    "--server": Shared("sampler.servers", list[str], "URL", "A running vLLM or SGLang server. Repeatable."),
    "--ray": Shared("ray.address", str, "ADDRESS", "Run environments and sandboxes on a Ray cluster."),
}
TRAINING = {
    "--steps": Shared("train.steps", int, "N", "Training steps."),
    "--learning-rate": Shared("train.learning_rate", float, "RATE", "AdamW's peak rate."),
    "--lora-rank": Shared("lora.r", int, "N", "The rank of a new LoRA."),
    "--from-run": Shared("train.from_run", str, "RUN", "Learn from a run's stored episodes."),
}
GRPO = {
    "--groups-per-step": Shared("train.groups_per_step", int, "N", "Tasks in each step."),
    "--beta": Shared("grpo.beta", float, "WEIGHT", "The KL penalty towards the starting policy."),
    "--curriculum": Shared("curriculum.kind", str, "mixture|unlock|adaptive", "Draw tasks by their difficulty."),
    "--teacher": Shared("teacher.policy", str, "POLICY", "Plays one member of each group, such as expert."),
    "--allow-off-policy": Shared("train.allow_off_policy", bool, "", "Let --from-run use another policy's episodes."),
}
GENERAL = {
    "--seed": Shared("run.seed", int, "N", "Seeds the whole run."),
    "--name": Shared("name", str, "NAME", "The run's name. By default run1, run2, ..."),
    "--recipe": Shared("recipe", str, "NAME", "A bundled set of settings."),
    "--config": Shared("config", str, "FILE.toml", "Settings from a file. By default ./grpoctl.toml."),
    "--set": Shared(".", list[str], "SECTION.KEY=VALUE", "Any setting. Repeatable."),
}


@dataclass(frozen=True)
class Given:
    """The shared options' values, by option."""

    values: Mapping[Shared, Any]

    def arguments(self, extra: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The keyword arguments of a phase. `extra` holds settings from the command's own parameters."""
        settings: dict[str, Any] = {}
        named: dict[str, Any] = {}
        for option, value in sorted(self.values.items(), key=lambda item: item[0].key != "."):  # Flags beat --set.
            if option.key.endswith("."):
                settings |= {option.key.lstrip(".") + key: item for key, item in (_pair(p, option) for p in value)}
            else:
                (settings if "." in option.key else named)[option.key] = value
        for key, value in (extra or {}).items():
            if value is not None and settings.setdefault(key, value) != value:
                raise UsageError(f"{key} was given twice, as {settings[key]} and as {value}. Give it once.")
        return {"settings": settings, **named}


def _pair(text: str, option: Shared) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise UsageError(f"{text!r} is not {option.metavar}.")
    try:
        return key.strip(), json.loads({"True": "true", "False": "false"}.get(value, value))
    except ValueError:
        return key.strip(), value


def sharing(**panels: Mapping[str, Shared]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add options to a command, in help panels, and pass their values as its parameter `given`."""
    options = {
        flag[2:].replace("-", "_"): (flag, s, title) for title, group in panels.items() for flag, s in group.items()
    }

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            shared = {option: values.pop(name) for name, (_, option, _) in options.items()}
            command(given=Given({option: value for option, value in shared.items() if value is not None}), **values)

        parameters = [p for p in inspect.signature(command).parameters.values() if p.name != "given"]
        for name, (flag, option, title) in options.items():
            details = typer.Option(flag, metavar=option.metavar or None, help=option.help, rich_help_panel=title)
            annotation = Annotated[option.type | None, details]  # type: ignore[name-defined]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate

"""Each command's options, spelt once, for the command line and as Python keywords."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..core.errors import UsageError
from ..core.progress import log


@dataclass(frozen=True)
class Option:
    """`key` is the setting. One that ends in a dot takes KEY=VALUE pairs, whose keys go after it."""

    key: str
    type: Any
    metavar: str
    help: str
    hidden: bool = False


Options = dict[str, Option]

ENVIRONMENT = {
    "--env": Option("env.name", list[str], "NAME|FILE.py:CLASS[@WEIGHT]", "The environment. Several are mixed."),
    "--env-arg": Option(
        "env.args.", list[str], "KEY=VALUE", "An argument of the environment, or env:NAME for a secret."
    ),
    "--tool": Option("env.tools", list[str], "FILE.py:FUNCTION", "A function that the policy may call. Repeatable."),
    "--mcp": Option("env.mcp", list[str], "CMD|URL", "An MCP server whose tools the policy may call. Repeatable."),
    "--agent": Option("env.agent", str, "FILE.py:FUNCTION", "Your agent, called with (task, llm) for each episode."),
    "--agent-command": Option("env.agent_command", str, "CMD", "Your agent as a command, with the row on stdin."),
    "--data": Option(
        "data.path", list[str], "FILE[@WEIGHT]", "A file of prompts, or a Hub data set. Several are mixed."
    ),
    "--eval-data": Option("data.eval_path", str, "FILE", "A file that is the val split."),
    "--prompt": Option("data.prompt", str, "COLUMN|TEMPLATE", "The prompt's column, or text with {column} places."),
    "--answer": Option("data.answer", str, "COLUMN", "The reference, which rewards get as `answer`. May be dotted."),
    "--holdout": Option("data.holdout", float, "SHARE", "Held out for val, and again for test. 0 evaluates nothing."),
    "--reward": Option("reward.functions", list[str], "NAME|FILE.py:FUNCTION[@WEIGHT]", "Or model:ID. Repeatable."),
    "--reward-arg": Option(
        "reward.args.", list[str], "NAME.KEY=VALUE", "An argument of a reward, or env:NAME for a secret."
    ),
    "--success": Option("reward.success", str, "'NAME>=X'", "What counts as success: a function, a part or `reward`."),
    "--judge": Option("judge.model", str, "MODEL", "A model at an OpenAI-compatible endpoint that scores episodes."),
    "--base-url": Option("api.base_url", str, "URL", "The endpoint of a judge, a teacher or an openai:MODEL policy."),
    "--sandbox": Option("sandbox.kind", str, "KIND", "bubblewrap, docker, podman, kubernetes, or none (unconfined)."),
}
MODEL = {
    "--model": Option("model.name", str, "ID|DIR", "The base model."),
    "--adapter": Option("model.adapter", str, "REF", "A run, RUN@STEP, a PEFT folder or a Hub id to start from."),
    "--chat-template": Option("model.chat_template", str, "FILE", "Replaces the model's chat template."),
    "--load-in-4bit": Option("model.load_in_4bit", bool, "", "Quantise the base to NF4 (QLoRA)."),
    "--loader": Option("model.loader", str, "transformers|unsloth", "What loads the weights."),
    "--trust-remote-code": Option("model.trust_remote_code", bool, "", "Run code that comes with the model."),
}
PROMPTING = {
    "--system": Option("rollout.system", str, "TEXT", "A system message for every prompt."),
    "--template-arg": Option("rollout.chat_template_kwargs.", list[str], "KEY=VALUE", "For the chat template."),
    "--prefill": Option("rollout.prefill", str, "TEXT", "The start of each reply, which carries no loss."),
    "--stop": Option("rollout.stop", list[str], "TEXT", "A string that ends a reply. Repeatable."),
}
PLAYING = {
    **PROMPTING,
    "--policy": Option("rollout.policy", str, "POLICY", "expert, noop, FILE.py:FUNCTION or openai:MODEL."),
    "--split": Option("rollout.split", str, "train|val|test", "The split to play."),
    "--seeds": Option("rollout.seeds", str, "START:STOP[:STEP]|A,B", "Pick tasks by seed. The stop is excluded."),
    "--task-ids": Option("rollout.task_ids", str, "A,B", "Pick tasks by id."),
    "--num-generations": Option("rollout.num_generations", int, "N", "Episodes for each task."),
    "--max-turns": Option("rollout.max_turns", int, "N", "Replies in an episode."),
    "--max-new-tokens": Option("rollout.max_new_tokens", int, "N", "Tokens in a reply."),
    "--temperature": Option("rollout.temperature", float, "T", "0 is greedy."),
    "--max-concurrency": Option("rollout.max_concurrency", int, "N", "Episodes in play at once."),
    "--sampler": Option("sampler.kind", str, "local|vllm|sglang", "What samples the model's replies."),
    "--server": Option("sampler.servers", list[str], "URL", "A running vLLM or SGLang server. Repeatable."),
    "--ray": Option("ray.address", str, "ADDRESS", "Run environments and sandboxes on a Ray cluster."),
}
TRAINING = {
    "--steps": Option("train.steps", int, "N", "Training steps."),
    "--learning-rate": Option("train.learning_rate", float, "RATE", "AdamW's peak rate."),
    "--lora-rank": Option("lora.r", int, "N", "The rank of a new LoRA."),
    "--from-run": Option("train.from_run", str, "RUN", "Learn from a run's stored episodes."),
}
GRPO = {
    "--groups-per-step": Option("train.groups_per_step", int, "N", "Tasks in each step."),
    "--beta": Option("grpo.beta", float, "WEIGHT", "The KL penalty towards the starting policy."),
    "--curriculum": Option(
        "curriculum.kind", str, "history|mixture|unlock|adaptive", "Draw tasks by their results, or their difficulty."
    ),
    "--teacher": Option("teacher.policy", str, "POLICY", "Plays one member of each group, such as expert."),
    "--distill-from": Option("distill.source", str, "REF|MODEL|URL", "A model that scores the policy's own tokens."),
    "--allow-off-policy": Option("train.allow_off_policy", bool, "", "Let --from-run use another policy's episodes."),
}
GENERAL = {
    "--seed": Option("run.seed", int, "N", "Seeds the whole run."),
    "--name": Option("name", str, "NAME", "The run's name. By default run1, run2, ..."),
    "--recipe": Option("recipe", str, "NAME", "A bundled set of settings."),
    "--config": Option("config", str, "FILE.toml", "Settings from a file. By default ./grpoctl.toml."),
    "--set": Option(".", list[str], "SECTION.KEY=VALUE", "Any setting. Repeatable."),
}
# For `sft` and `dpo`, --data holds examples and not tasks.
WARM_START = {
    "--data": Option("warm_start.data", str, "FILE", "A file of examples, or a Hub data set of them."),
    "--prompt": replace(ENVIRONMENT["--prompt"], key="warm_start.prompt"),
    "--answer": Option("warm_start.answer", str, "COLUMN", "The reply to learn, or the chosen one. May be dotted."),
    **PROMPTING,
    **TRAINING,
    "--num-train-epochs": Option(
        "train.num_train_epochs", float, "N", "Passes over the examples, in place of --steps."
    ),
    "--batch-size": Option("warm_start.batch_size", int, "N", "Examples in each step."),
}
DPO = {"--beta": Option("warm_start.dpo_beta", float, "BETA", "Higher keeps the policy nearer to its start.")}
EVALUATION = {
    **{flag: option for flag, option in ENVIRONMENT.items() if flag not in WARM_START},
    **{flag: PLAYING[flag] for flag in ("--max-turns", "--max-new-tokens", "--max-concurrency")},
}
_ALL = ENVIRONMENT | MODEL | PLAYING | TRAINING | GENERAL


def _only(*flags: str) -> Options:
    return {flag: _ALL[flag] for flag in flags}


def _changed(options: Options, flag: str, **changes: Any) -> Options:
    return options | {flag: replace(options[flag], **changes)}


_EVALUATING = _changed(
    _changed(PLAYING, "--temperature", key="eval.temperature"), "--num-generations", key="eval.num_generations"
)
_CHECKING = _only(*(flag for flag in PLAYING if flag not in ("--policy", "--num-generations", "--temperature")))
_REPLYING = _only(*PROMPTING, "--max-new-tokens", "--temperature")
_TRAINING = {
    "Environment": ENVIRONMENT,
    "Model": MODEL,
    "Playing": _changed(PLAYING, "--policy", hidden=True),  # It is refused, with advice.
    "Training": TRAINING | GRPO,
    "Settings": GENERAL,
}
PANELS: dict[str, dict[str, Options]] = {
    "collect": {"Environment": ENVIRONMENT, "Model": MODEL, "Playing": PLAYING, "Settings": GENERAL},
    "eval": {"Environment": ENVIRONMENT, "Model": MODEL, "Playing": _EVALUATING, "Settings": GENERAL},
    "train": _TRAINING,
    "sweep": _TRAINING | {"Settings": _changed(GENERAL, "--name", help="By default sweep1. Its runs are NAME-1, ...")},
    "sft": {"Training": WARM_START, "Model": MODEL, "Evaluation": EVALUATION, "Settings": GENERAL},
    "dpo": {"Training": WARM_START | DPO, "Model": MODEL, "Evaluation": EVALUATION, "Settings": GENERAL},
    "demo": {"Settings": _only("--model", "--steps", "--seed", "--name", "--set")},
    "resume": {
        "Machinery": _only("--sampler", "--server", "--ray", "--max-concurrency", "--set"),
        "Secrets, given again": _only("--env-arg", "--reward-arg"),
    },
    "rescore": {
        "Grading": _only("--reward", "--reward-arg", "--success", "--judge", "--base-url", "--sandbox"),
        "Settings": _only("--name", "--set"),
    },
    "compare": {
        "Where to play first": ENVIRONMENT,
        "Playing": {flag: option for flag, option in _EVALUATING.items() if flag != "--policy"},
        "Settings": _changed(
            _only("--seed", "--recipe", "--config", "--set"), "--config", help="Settings from a file."
        ),
    },
    "check": {
        "Environment": ENVIRONMENT,
        "Model": _only("--model", "--chat-template", "--trust-remote-code"),
        "Playing": _CHECKING,
        "Settings": _only("--recipe", "--config", "--set"),
    },
    "serve": {
        "Model": MODEL,
        "Replies": _REPLYING,
        "Settings": _only("--max-concurrency", "--sampler", "--server", "--config", "--set"),
    },
    "chat": {"Model": MODEL, "Replies": _REPLYING, "Settings": _only("--config", "--set")},
    "doctor": {
        "Settings": _only(
            *("--env", "--sandbox", "--model", "--trust-remote-code", "--lora-rank", "--load-in-4bit"),
            *("--recipe", "--config", "--set"),
        )
    },
}


def keyword(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def options_of(command: str) -> Options:
    """By keyword."""
    return {keyword(flag): option for panel in PANELS[command].values() for flag, option in panel.items()}


def as_settings(values: Mapping[Option, Any]) -> dict[str, Any]:
    """Options' values by dotted key. Other options stand above --set, and a later pair above an earlier one."""
    settings: dict[str, Any] = {}
    for option, value in sorted(values.items(), key=lambda item: item[0].key != "."):
        for name, item in _pairs(value, option) if option.key.endswith(".") else [("", value)]:
            if (key := option.key.lstrip(".") + name) in settings:
                log.warning(f"{key} was given more than once. The last one counts, and an option stands above --set.")
            settings[key] = item
    return settings


def _pairs(value: Any, option: Option) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    return [_pair(str(text), option) for text in (value if isinstance(value, list | tuple) else [value])]


def _pair(text: str, option: Option) -> tuple[str, Any]:
    key, value = key_and_text(text, option.metavar)
    return key, value_of(value)


def key_and_text(text: str, metavar: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise UsageError(f"{text!r} is not {metavar}.")
    return key.strip(), value


def value_of(text: str) -> Any:
    """JSON where the text is that, and else the text."""
    try:
        return json.loads({"True": "true", "False": "false"}.get(text, text))
    except (ValueError, RecursionError):
        return text

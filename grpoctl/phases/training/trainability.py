"""Settings that cannot train, refused before any weights load; and those that would have no effect."""

import warnings

from ...core.errors import UsageError
from ...core.layers import parse
from ...core.mixture import naming, shares, sources_of
from ...core.progress import log
from ...core.settings import DistillSettings, GrpoSettings, LoraSettings, Settings
from ...rollout.samplers.vllm_process import sleeps
from ...session.origins.references import Reference

# Features after which an adapter is no longer a plain sum of low-rank products, to be joined with another.
UNSTACKABLE = (
    "use_dora",
    "modules_to_save",
    "target_parameters",
    "lora_bias",
    "trainable_token_indices",
    "layer_replication",
)
SHAPE = ("r", "alpha", "targets", "use_rslora", "router", "vision")


def check_start(settings: Settings, start: Reference) -> None:
    """Refuse any kind of training whose result could not be saved as one adapter, or one model."""
    lora, config = settings.lora, start.adapter_config
    if settings.rollout.policy:
        raise UsageError("A scripted policy has no weights to train. Collect with it, then use `sft --from-run`.")
    if not lora.enabled and settings.model.load_in_4bit:
        raise UsageError("4-bit weights cannot train. Keep the LoRA, or --set model.load_in_4bit=false.")
    if start.folder and lora.enabled != bool(config):
        raise UsageError(
            f"{start.exact} and this run differ in whether all weights train. "
            f"Use `grpoctl export {start.exact} --merged --out DIR`, then --model DIR."
        )
    if lora.stack and not config:
        raise UsageError("lora.stack puts a new LoRA on a starting adapter. Name one with --adapter or --from-dpo.")
    if config and not lora.stack:
        _warn_of_unused_shape(lora, start, config.get("r"))
    if not lora.enabled and (given := _given_shape(lora, start)):
        warnings.warn(f"All weights train, so {' and '.join(given)} will have no effect.", stacklevel=1)
    if lora.stack and config:
        features = [name for name in UNSTACKABLE if config.get(name)]
        features += ["bias"] if config.get("bias", "none") != "none" else []
        if config.get("init_lora_weights", True) not in (True, False, "gaussian"):
            features.append("init_lora_weights")
        if features:
            raise UsageError(
                f"A new LoRA cannot be joined with {start.exact}, which uses {' and '.join(features)}. "
                "Continue that adapter instead: --set lora.stack=false"
            )


def _given_shape(lora: LoraSettings, start: Reference) -> list[str]:
    """The settings of a new LoRA that are neither defaults nor inherited."""
    usual = [LoraSettings(), *([parse(start.run.settings).lora] if start.run else [])]
    return [f"lora.{key}" for key in SHAPE if all(getattr(lora, key) != getattr(other, key) for other in usual)]


def _warn_of_unused_shape(lora: LoraSettings, start: Reference, rank: int | None) -> None:
    given = [name for name in _given_shape(lora, start) if name != "lora.r" or lora.r != rank]
    if lora.r != rank and "lora.r" not in given:  # A default looks the same when it was asked for.
        log.info(f"{start.exact} is continued at its own rank, {rank}. --lora-rank ({lora.r}) is for a new LoRA.")
    if given:
        warnings.warn(
            f"{start.exact} is continued in its own shape, so {' and '.join(given)} will have no effect. "
            "For a new LoRA on top of it: --set lora.stack=true",
            stacklevel=1,
        )


def check_grpo(settings: Settings) -> None:
    grpo = settings.grpo
    _check_distillation(settings)
    for name, own in sources_of(settings).items():
        if shares(settings)[name]:
            with naming(name):
                _check_groups(own)
    if settings.mix:
        _check_mixture(settings)
    if not settings.rollout.temperature or settings.rollout.top_k == 1:
        raise UsageError(
            "Greedy episodes of a task are all alike and teach nothing. Use --temperature above 0, top-k above 1."
        )
    if settings.rollout.split not in (None, "train"):
        raise UsageError(f"Training plays the train split; {settings.rollout.split} is held out. Drop --split.")
    if grpo.mini_batches > settings.train.groups_per_step:
        raise UsageError(f"grpo.mini_batches is {grpo.mini_batches}, more than --groups-per-step. Each needs a group.")
    if settings.train.sharding == "fsdp2" and (settings.model.load_in_4bit or settings.model.loader == "unsloth"):
        raise UsageError("FSDP2 shards neither 4-bit weights nor Unsloth's. Use --set train.sharding=ddp.")
    if settings.train.lag:
        _check_lag(settings)
    clips = ("epsilon", "epsilon_high", "delta")
    set_clips = [f"grpo.{name}" for name in clips if getattr(grpo, name) != GrpoSettings.model_fields[name].default]
    if set_clips and grpo.num_iterations == grpo.mini_batches == 1 and not settings.train.from_run:
        warnings.warn(
            f"With one update for each batch every ratio is 1, so {' and '.join(set_clips)} will have no effect. "
            "Clipping acts with grpo.num_iterations or grpo.mini_batches above 1.",
            stacklevel=1,
        )


def _check_groups(settings: Settings) -> None:
    distill = settings.distill
    for_rewards = {
        "--teacher": settings.teacher.policy,
        f"--curriculum {settings.curriculum.kind}": settings.curriculum.kind in ("history", "adaptive"),
        "grpo.refill_rounds": settings.grpo.refill_rounds,
        "reward.shuffle": settings.reward.shuffle,
    }
    if distill.share == 1 and (idle := [name for name, value in for_rewards.items() if value]):
        raise UsageError(
            f"{idle[0]} acts through the reward, which has no share of the loss while distill.weight is 1. "
            "Leave it out, or --set distill.weight=0.5"
        )
    if settings.rollout.num_generations < 2 and distill.share < 1:
        raise UsageError(
            "GRPO compares the episodes of a task with each other, so --num-generations must be 2 or more."
            + (" To distil alone: --set distill.weight=1" if distill.source else "")
        )


def _check_mixture(settings: Settings) -> None:
    if any(source.weight and source.curriculum.kind == "history" for source in settings.mix.values()):
        raise UsageError("--curriculum history steers a run of one source. In a mixture, use `adaptive` or none.")
    if settings.grpo.scale_rewards == "none" and sum(bool(source.weight) for source in settings.mix.values()) > 1:
        log.warning(
            "grpo.scale_rewards is `none`, so a source whose rewards lie further apart has more of the gradient."
        )


def _check_distillation(settings: Settings) -> None:
    distill = settings.distill
    if not distill.source and distill != DistillSettings():
        raise UsageError("distill.weight and distill.server need a model to distil from. Add --distill-from.")
    if distill.source and not distill.weight:
        warnings.warn("distill.weight is 0, so --distill-from will have no effect.", stacklevel=1)
    if distill.share and distill.server and settings.rollout.temperature != 1:
        raise UsageError("A server scores tokens only at temperature 1. Use --temperature 1, or a local model.")
    samplers = {url.rstrip("/").removesuffix("/v1") for url in settings.sampler.servers}
    if not settings.lora.enabled and (distill.server or "").rstrip("/").removesuffix("/v1") in samplers:
        raise UsageError("The sampler's server will hold the policy's weights. Give --distill-from another server.")


def _check_lag(settings: Settings) -> None:
    sampler, off = settings.sampler, "--set train.lag=0"
    if settings.train.sharding == "fsdp2":
        raise UsageError(
            f"train.lag plays with a copy of the policy, which FSDP2 shards. Use --set train.sharding=ddp or {off}."
        )
    if settings.model.loader == "unsloth":
        raise UsageError(
            f"train.lag runs two passes at once, and Unsloth's share buffers. Use --loader transformers or {off}."
        )
    if sampler.kind != "local" and not sampler.servers and sleeps(sampler, settings.model):
        raise UsageError(
            "train.lag samples during updates, when a vLLM that shares the GPU sleeps. "
            f"Give it its own with --set 'sampler.devices=[1]', or use --sampler local or {off}."
        )

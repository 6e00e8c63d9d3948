"""The files that leave the home: a checkpoint with its card, or a run's episodes."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ...core.errors import UsageError
from ...core.images import FAMILIES
from ...core.layers import Layer, flatten, plain_key, without
from ...core.places import IMAGES
from ...core.progress import log
from ...core.seeds import content_id
from ...core.settings import SOURCE_SECTIONS, ModelSettings, Settings
from ...core.task import SPLITS
from ...registry.episodes import EpisodeStore
from ...registry.files import files_in
from ...registry.home import Home, to_json
from ...registry.legacy import shown_provenance
from ...registry.runs import Run, lineage
from ...reporting.card import Card, Place, episodes_card, model_card
from ...session.origins.references import ADAPTER_FILES, ADAPTER_FOLDER, TEMPLATE_FILE, VOCABULARIES, Reference, resolve
from .privacy import public_name, public_settings

Files = dict[str, Path | bytes]

MANIFEST = "grpoctl.json"
MODEL_FILES = ("config.json", "generation_config.json")
ALWAYS_SHOWN = ("env.name", "run.seed", "train.steps", "eval.temperature", "rollout.max_new_tokens")
SHOWN_FOR_GRPO = ("grpo.loss_type", "train.groups_per_step", "rollout.num_generations", "rollout.temperature")


@dataclass(frozen=True)
class Weights:
    """What is exported. `model` says how its base is loaded. `gap` is set where `folder` holds a merged copy.

    `gguf` describes that copy if it is one for llama.cpp.
    """

    source: Reference
    model: ModelSettings
    folder: Path
    gap: Mapping[str, float] | None = None
    gguf: Mapping[str, Any] | None = None


def find_weights(home: Home, ref: str) -> Weights:
    # An evaluation stands for the weights that it played.
    source = resolve(home, resolve(home, ref).exact)
    if source.folder is None and ref.endswith("@0"):
        raise UsageError(f"{ref} is the base model, with no adapter. Name a checkpoint, such as {ref[:-2]}@last.")
    if source.folder is None:
        raise UsageError(f"{ref} trained no weights. Name a `train`, `sft` or `dpo` run.")
    if source.run:
        return Weights(source, ModelSettings(**source.run.settings["model"]), source.folder)
    config = source.adapter_config or {}
    if not (base := config.get("base_model_name_or_path")):
        raise UsageError(f"{ref} does not name its base. Set base_model_name_or_path in its {ADAPTER_FILES[0]}.")
    template = source.folder / TEMPLATE_FILE
    model = ModelSettings(
        name=base,
        revision=config.get("revision"),
        dtype="fp32",
        chat_template=str(template) if template.exists() else None,
    )
    return Weights(source, model, source.folder)


def identity(run: Run) -> str:
    """An id that tells this run from one of the same name in another home."""
    return content_id("published", run.owner)


def title(run: Run) -> str:
    """MODEL-ENV-RUN, as a repository may be named."""
    parts = [Path(run.model or "").name[:40], (run.env or "").rpartition(":")[2][:24], run.name]
    return re.sub(r"[^A-Za-z0-9_.]+|\.[.-]+", "-", "-".join(parts))[-96:].strip("-.").replace("--", "-")


def title_of(weights: Weights) -> str:
    return title(run) if (run := weights.source.run) else public_name(weights.source.exact or "")


def outdated(present: Sequence[str], files: Files) -> list[str]:
    """What is left of earlier weights, and would be loaded as if it belonged to the new ones."""
    if "Modelfile" in files:  # A GGUF file is whole in itself.
        return []
    shards = [name for name in present if fnmatch(name, "model*.safetensors*")]
    earlier = {*ADAPTER_FOLDER, *shards, *(MODEL_FILES if shards else ())}
    return [name for name in present if name in earlier and name not in files]


def weight_files(home: Home, weights: Weights, place: Place) -> Files:
    """The weights, card, plots and manifest. Only a local export keeps a local base's path, so that it loads here."""
    run, adapter = weights.source.run, None if weights.gap else weights.source.adapter_config
    paths = [weights.folder / name for name in ADAPTER_FOLDER] if adapter else files_in(weights.folder)
    files: Files = {path.relative_to(weights.folder).as_posix(): path for path in paths if path.exists()}
    base = weights.model.name or ""
    if place.repo:
        files |= {name: _without_paths(weights.folder / name) for name in files if name.endswith("config.json")}
    about = _about_run(home, run, weights.source.step) if run else {}
    plots = {Path(plot).name: home.path / plot for plot in ((run and run.result) or {}).get("plots", [])}
    plots = {name: path for name, path in plots.items() if path.exists()}
    card = Card(
        title=title_of(weights),
        place=place,
        model=weights.model.model_dump() | {"name": public_name(base) if place.repo else base},
        base_is_local=public_name(base) != base,
        adapter=adapter,
        own_template=TEMPLATE_FILE in files,
        **(_about_tokens(weights.folder) if adapter and files.keys() & VOCABULARIES else {}),
        sees=_sees(weights.folder, adapter),
        gap=weights.gap,
        gguf=weights.gguf,
        plots=list(plots),
        **about,
    )
    losses = {"": card.worse} | {f" of the source {name}": change for name, change in card.worse_sources.items()}
    for where, change in losses.items():
        if change:
            log.warning(
                f"{weights.source.exact} did worse than its start on the held-out test{where}: {change['delta']:+.3f} "
                f"in reward, p = {change['p_value']:.2g}. Its card says so at the top."
            )
    manifest = {"step": card.step, "result": card.result, "merge_gap": card.gap}
    return files | plots | {"README.md": model_card(card).encode(), MANIFEST: _manifest(run, manifest)}


def _sees(folder: Path, adapter: Mapping[str, Any] | None) -> bool:
    """Whether the model is of a type that is shown images. An adapter names the module of its base's class."""
    if adapter:
        return any(
            part in FAMILIES for part in (adapter.get("auto_mapping") or {}).get("parent_library", "").split(".")
        )
    config = folder / MODEL_FILES[0]
    return config.exists() and json.loads(config.read_text(encoding="utf-8")).get("model_type") in FAMILIES


def _about_tokens(adapter: Path) -> dict[str, Any]:
    from ...models.vocabulary import saved_rows

    return {"own_tokenizer": True, "embeddings": saved_rows(adapter)}


def _without_paths(file: Path) -> bytes:
    config = json.loads(file.read_text(encoding="utf-8"))
    paths = {k: v for k, v in config.items() if k.endswith(("path", "file")) and isinstance(v, str)}
    return json.dumps(config | {key: public_name(value) for key, value in paths.items()}, indent=2).encode()


def _about_run(home: Home, run: Run, step: int | None) -> dict[str, Any]:
    result = run.result or {}
    tested = "test" in result and result.get("checkpoint") == step
    return {
        "kind": run.kind,
        "step": step,
        "lineage": [_ancestor(ancestor) for ancestor in lineage(home, run)],
        "settings": _notable(run),
        "result": {key: result.get(key) for key in ("start", "test", "difference")} if tested else None,
        "versions": run.provenance["versions"],
    }


def _ancestor(run: Run) -> dict[str, Any]:
    settings = public_settings(run)
    source = settings.get("distill.source")
    return {
        "name": run.name,
        "kind": run.kind,
        "env": "+".join(run.weights) or settings["env.name"],
        "mixed": bool(run.weights),
        "start": settings["model.adapter"],
        "distilled_from": source,
        "distill_share": settings["distill.weight"] if source else 0,
    }


def _notable(run: Run) -> Layer:
    """The main settings and any that are not the default, except those that had no part in this run."""
    settings, defaults = public_settings(run), flatten(Settings().model_dump())
    shown = [*ALWAYS_SHOWN, *(SHOWN_FOR_GRPO if run.kind == "train" else ())]
    unused = ["warm_start" if run.kind == "train" else "grpo"]
    if settings["lora.enabled"] and (settings["lora.stack"] or not settings["model.adapter"]):
        shown += ["lora.r", "lora.alpha", "lora.targets"]
    else:
        unused += ["lora.r", "lora.alpha", "lora.targets", "lora.use_rslora", "lora.router", "lora.vision"]
    if run.weights:  # Each source has its own.
        unused += SOURCE_SECTIONS
    return {
        key: value
        for key, value in without(settings, *unused).items()
        if plain_key(key) in shown or value != defaults.get(plain_key(key))
    }


def _manifest(run: Run | None, more: Mapping[str, Any]) -> bytes:
    if run:
        provenance = {key: shown_provenance(run.provenance)[key] for key in ("versions", "hashes")}
        more = {"run": run.name, "id": identity(run), **more, "settings": public_settings(run), **provenance}
    return json.dumps(more, indent=2).encode()


def episode_files(home: Home, run: Run, weights: Place, hide: Callable[[Any], Any], scratch: Path) -> Files:
    """A run's episodes as a data set, without errors, notes and task sources: they hold tracebacks and paths."""
    store = EpisodeStore(home, run.name)
    counts: dict[str, int] = {}
    images: Files = {}
    for split in SPLITS:
        with (scratch / f"{split}.jsonl").open("w", encoding="utf-8") as file:
            for episode in (e for step in range(store.last_step() + 1) for e in store.read(step, split) if e.graded):
                row = {
                    key: getattr(episode, key) for key in ("step", "sample", "outcome", "reward", "success", "teacher")
                }
                row |= {"task_id": episode.task.id, "parts": dict(episode.parts)}
                row |= {"source": episode.task.source_name} if run.weights else {}
                file.write(to_json(hide(row | {"messages": [m.to_dict() for m in episode.messages]})) + "\n")
                images |= {f"{IMAGES}/{image}": image.path for m in episode.messages for image in m.images}
                counts[split] = counts.get(split, 0) + 1
    if not counts:
        raise UsageError(f"{run.name} has no episodes to publish. Drop --episodes.")
    card = episodes_card(title(run), public_name(run.env or ""), weights, counts)
    files: Files = {f"{split}.jsonl": scratch / f"{split}.jsonl" for split in counts}
    return files | images | {"README.md": card.encode(), MANIFEST: _manifest(run, {})}

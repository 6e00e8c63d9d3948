"""What `--distill-from` means: a REF, a whole model or a server."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import UsageError
from ...core.layers import Layer, parse
from ...core.settings import DistillSettings, ModelSettings
from ...registry.home import Home
from ...registry.runs import find_run
from ...rollout.endpoint import check_endpoint
from .references import Reference, resolve


@dataclass(frozen=True)
class LocalSource:
    """The model to distil from: a base, and any trained `weights` on it."""

    model: ModelSettings
    weights: Reference

    @property
    def exact(self) -> str:
        """A name that will always mean it, once a Hub model's revision is known."""
        return self.weights.exact or "@".join(filter(None, (self.model.name, self.model.revision)))


def settled_source(home: Home, distill: DistillSettings, policy: ModelSettings) -> Layer:
    """Check a new run's source, and name it exactly. A URL stands for its server's model, until that is asked."""
    check_endpoint(distill.server, None)
    if not distill.source:
        return {}
    if "://" in distill.source and distill.server not in (None, distill.source):
        raise UsageError("With distill.server, --distill-from names a model of that server, and is no URL.")
    if "://" in distill.source:
        check_endpoint(distill.source, None)
        return {"distill.server": distill.source}
    return {} if distill.server else {"distill.source": find_source(home, distill.source, policy).exact}


def find_source(home: Home, name: str, policy: ModelSettings) -> LocalSource:
    """Resolve a source that is no server. It is loaded on the `policy`'s device, in its precision."""
    if whole := _whole_model(home, name):
        return LocalSource(policy.model_copy(update=whole), Reference())
    weights = resolve(home, name)
    if weights.exact and weights.exact != name:  # An evaluation, or RUN@0, stands for the weights that it played.
        weights = resolve(home, weights.exact)
    base: dict[str, object] = {}
    if weights.run:
        base = parse(weights.run.settings).model.model_dump(include={"name", "revision", "load_in_4bit"})
        if not base["name"]:
            raise UsageError(f"A script played {name}, so it has no log-probs. For its episodes: sft --from-run {name}")
    elif (config := weights.adapter_config or {}).get("base_model_name_or_path") not in (None, "", policy.name):
        base = {"name": _absolute(config["base_model_name_or_path"]), "revision": config.get("revision")}
    elif config.get("revision"):
        base = {"revision": config["revision"]}
    return LocalSource(policy.model_copy(update=base), weights)


def _whole_model(home: Home, name: str) -> dict[str, object] | None:
    """Its `name` and `revision`, if it is a folder or a Hub id with all weights and no run's checkpoint."""
    repo, _, revision = name.partition("@")
    if find_run(home, repo):
        return None
    if (path := Path(name).expanduser()).exists():
        whole = (path / "config.json").exists() and not (path / "adapter_config.json").exists()
        ours = path.resolve().is_relative_to(home.path)
        return {"name": _absolute(name), "revision": None} if whole and not ours else None
    if repo.count("/") == 1 and not path.parent.exists():
        from huggingface_hub import hf_hub_download

        with suppress(Exception):  # The client's errors share no base class. `resolve` goes on to say what is wrong.
            commit = Path(hf_hub_download(repo, "config.json", revision=revision or None)).parent.name
            return {"name": repo, "revision": commit}
    return None


def _absolute(name: str) -> str:
    return str(path.resolve()) if (path := Path(name).expanduser()).exists() else name

"""Giving a run its secrets, when it begins and again when it is resumed."""

from ...core.layers import Layer, build, changed, everywhere, flatten, spread, within, without
from ...core.mixture import sources_of
from ...core.progress import log
from ...core.secret_settings import comparable, marks, revealed
from ...core.settings import Settings
from ...registry.runs import Run
from ...registry.secrets import held
from ...rollout.endpoint import api_model

ARGUMENTS = ("env.args", "reward.args", "api.extra_body", "judge.extra_body", "sandbox.arguments")


def with_secrets(settings: Settings, kind: str) -> Settings:
    """Fill in the secrets, for use and never for storing. A missing one is refused, if the run has a use for it."""
    layer = flatten(settings.model_dump())
    unused = ["env", "sampler"] if kind == "rescore" else []
    sources = sources_of(settings).values()
    if kind == "rescore" or not any(api_model(own.rollout.policy or own.teacher.policy) for own in sources):
        unused.append("api.extra_body")
    judges = [key.removesuffix(".model") for key in everywhere(layer, "judge.model") if not layer[key]]
    unused = everywhere(layer, *unused) + judges
    return build(layer | revealed(without(layer, *unused)))


def say_how_to_give_again(run: Run) -> None:
    if given := {variable: key for variable, key in marks(run.settings).items() if variable in held(run.owner)}:
        log.warning(
            f"{run.name} does not store its secrets. For a later resume, eval, compare or rescore, give them again:\n"
            + "".join(f"    export {variable}=...  # the secret in {key}\n" for variable, key in given.items())
            + "Or give env:NAME as the value in the first place, and it is read from $NAME each time."
        )


def given_again(stored: Settings, asked: Layer) -> Layer:
    """What a resume was asked that changes nothing but a secret."""
    asked = spread(asked, stored)
    before, after = (comparable(flatten(settings.model_dump())) for settings in (stored, changed(stored, asked)))
    arguments = within(asked, *everywhere(before, *ARGUMENTS))
    return {key: value for key, value in arguments.items() if key in before and before[key] == after[key]}

"""The parts of a run that are other people's models: a policy, a teacher or a judge at an endpoint."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from ..core.errors import UsageError
from ..core.layers import Layer
from ..core.settings import ApiSettings, Settings
from ..inputs.text import decode
from ..registry.verdicts import Verdicts
from ..rollout.endpoint import PREFIX, Endpoint, check_endpoint, full_url
from ..rollout.judge import Judge


def settled_judge(settings: Settings) -> Layer:
    """A judge's endpoint and rubric are stored with it, so that a run that inherits the judge gets the same one."""
    judge, api = settings.judge, settings.api
    check_endpoint(api.base_url, api.key_variable)
    check_endpoint(judge.base_url, judge.key_variable)
    if judge.model is None:
        return {}
    url = full_url(judge.base_url or api.base_url)
    check_endpoint(url, None)
    shared = api if url == full_url(api.base_url) else ApiSettings()  # A key of `api` goes to no other host.
    return {
        "judge.model": judge.model.removeprefix(PREFIX),
        "judge.base_url": url,
        "judge.key_variable": judge.key_variable or shared.key_variable,
        "judge.rubric": judge.rubric and _rubric(judge.rubric),
    }


def _rubric(value: str) -> str:
    """A single word is no rubric, and is more likely a mistyped file."""
    if len(value) < 250 and (path := Path(value).expanduser()).is_file():
        value = decode(path.read_bytes(), value).strip()
    elif len(value.split()) == 1:
        raise UsageError(f"There is no file {value}. judge.rubric is a file, or the rubric itself in a few words.")
    return value


@contextmanager
def open_judge(settings: Settings, verdicts: Verdicts) -> Iterator[Judge | None]:
    judge = settings.judge
    if judge.model is None:
        yield None
        return
    own = {"base_url": judge.base_url, "key_variable": judge.key_variable, "extra_body": judge.extra_body}
    with closing(Endpoint(judge.model, settings.api.model_copy(update=own))) as endpoint:
        yield Judge(endpoint, judge, verdicts)

"""The parts of a run that are other people's models: a policy, a teacher or a judge at an endpoint."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from ...core.errors import UsageError
from ...core.layers import Layer
from ...core.progress import log
from ...core.settings import ApiSettings, Settings
from ...inputs.text import decode
from ...registry.verdicts import Verdicts
from ...rollout.endpoint import PREFIX, Endpoint, check_endpoint, full_url
from ...rollout.grading.judge import Judge

LIKE_A_PATH = re.compile(r"(~|\.{0,2})/\S.*|\S+\.[a-z]{2,5}")


def settled_judge(settings: Settings) -> Layer:
    """Settle a judge's endpoint and rubric, so that a run that inherits the judge gets the same one."""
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
    """The text of the file that it names, or else itself, unless it is written like a path."""
    # Path's own methods raise for a long text, and for one that begins with a tilde.
    if os.path.isfile(path := os.path.expanduser(value)):  # noqa: PTH111, PTH113
        if not (text := decode(Path(path).read_bytes(), value).strip()):
            raise UsageError(f"The rubric {value} is empty. Write in it what the judge is to look for.")
        return text
    if LIKE_A_PATH.fullmatch(value):
        raise UsageError(f"There is no file {value}. judge.rubric is a file, or the rubric itself.")
    if len(value.split()) == 1:
        log.info(f"There is no file {value!r:.60}, so that is the judge's rubric itself.")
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

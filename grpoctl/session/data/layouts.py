"""The columns that a run uses: saying them, and keeping those of a run that 0.1.0 began."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...core.errors import UsageError
from ...core.layers import Layer, build, changed, flatten
from ...core.messages import PREFILL
from ...core.progress import log
from ...core.settings import DataSettings, Settings, WarmStartSettings
from ...inputs.code.plugins import find_env
from ...inputs.data.chats import chat_of, is_chat
from ...inputs.data.columns import Layout, at, carried_by, cell
from ...inputs.data.image_rows import COLUMNS, image_columns, images_of, read_with_images
from ...inputs.data.known_layouts import choose_layout, layout_if_any
from ...inputs.data.rows import Row, read_rows
from ...inputs.data.tasks import prompt_of, read_tasks
from ...registry.runs import Run

PROMPTS_OF_0_1 = {"tasks": ("prompt", "text", "question", "messages"), "sft": ("messages", "text"), "dpo": ("prompt",)}


def announce(path: str, data: DataSettings, kind: str, warm_start: WarmStartSettings | None = None) -> dict[str, Any]:
    """Say in one line what became of a file's columns, and give the same for the run to store."""
    rows, given = read_with_images(path, data), warm_start or data
    layout = choose_layout(rows, path, given.prompt, given.answer, kind)
    consumed = {"tasks": ("split", "scenario", "difficulty"), "sft": ("split",), "dpo": ("split", "rejected")}[kind]
    pictured = [data.images.lower()] if data.images else [] if data.images == "" else COLUMNS
    unused = [column for column in layout.unused() if column.lower() not in (*consumed, *pictured)]
    said = [_prompt_and_answer(layout, rows[0], kind, not warm_start and data.continue_final_message)]
    if count := sum(bool(images_of(row.data)) for row in rows):
        said.append(f"images in {count} of {len(rows)} rows")
    said += [f"tests from {', '.join(layout.tests)}"] if layout.tests else []
    said += [f"the model also gets {', '.join(layout.carried)}"] if layout.carried else []
    if unused:
        said.append(f"unused{', unless a reward asks for them' if kind == 'tasks' else ''}: {', '.join(unused):.300}")
    log.info(f"{path.rpartition('/')[2]}: {'; '.join(said)}.")
    return {"prompt": list(layout.prompt), "answer": layout.answer, "carried": list(layout.carried), "unused": unused}


def announce_to_agent(path: str, given: DataSettings) -> dict[str, Any]:
    """The same for an agent, which gets every column. The prompt still decides which rows are held out together."""
    layout = layout_if_any(rows := read_with_images(path, given, guess=True), path, given.prompt, given.answer)
    columns = dict.fromkeys(column for row in rows for column in row.data)
    said = [f"the agent gets each row whole ({', '.join(columns):.300})"]
    if given.use_splits:
        by = " and ".join(layout.shown) or "all their columns (name those that make a task with --prompt)"
        said.append(f"rows are told apart for the splits by {by}")
    said += [f"answer from {layout.answer}"] if layout.answer else []
    log.info(f"{path.rpartition('/')[2]}: {'; '.join(said)}.")
    return {"prompt": list(layout.prompt), "answer": layout.answer, "carried": [], "unused": []}


def _prompt_and_answer(layout: Layout, first: Row, kind: str, continued: bool) -> str:
    shown = (" and " if layout.template else " or ").join(layout.shown)
    if kind == "dpo":
        return f"prompt from {shown or 'what both sides share'}; replies from {layout.answer} and rejected"
    if layout.answer:
        return f"prompt from {shown}; {'reply' if kind == 'sft' else 'answer'} from {layout.answer}"
    chat = is_chat(value := cell(first.data, layout.column_in(first.data)))
    if kind == "sft":
        return f"prompt and replies from {shown}" if chat else f"{shown} is learnt whole, without a chat template"
    with at(first.source):
        ending = chat_of(value)[-1:] if chat and not continued else []
    answered = any(m.role == "assistant" and not m.extra.get(PREFILL) for m in ending)
    return f"prompt from {shown}; {'answer from its last reply' if answered else 'no answer column'}"


def to_build_on(run: Run) -> Layer:
    """A run's settings for another to inherit. One of 0.1.0 hands on the columns that it read, unless it misread."""
    layer = flatten(run.given_settings)
    if "columns" not in run.provenance:
        with suppress(UsageError):
            layer |= _task_columns(run.name, build(layer))
    return layer


def columns_begun_with(name: str, settings: Settings, kind: str) -> Settings:
    """The settings under which a run of 0.1.0, which had no choice of columns, reads the ones that it did then."""
    try:
        layer = {} if kind == "rescore" else _task_columns(name, settings)
        if kind in ("sft", "dpo") and settings.warm_start.data:
            layer |= _kept(name, settings.warm_start.data, kind, "warm_start")
            from .warm_start_rows import from_file  # It brings in torch.

            from_file(changed(settings, layer), kind)
    except UsageError as error:
        raise misread(name, str(error)) from error
    return changed(settings, layer)


def misread(name: str, reason: str) -> UsageError:
    return UsageError(
        f"{name} cannot go on: grpoctl 0.1.0 began it and, unless its file has changed, misread that file. "
        f"Start a new run.\n{reason}"
    )


def _task_columns(name: str, settings: Settings) -> Layer:
    if not (settings.data.path and find_env(settings.env.name).reads_columns):
        return {}
    paths = [path for path in (settings.data.eval_path, settings.data.path) if path]
    layer = {key: value for path in paths for key, value in _kept(name, path, "tasks", "data").items()}
    for path, rows in ((path, read_rows(path)) for path in paths):
        if columns := image_columns(rows, path, None, guess=True):
            raise UsageError(f"The model was never given the column {columns[0]}.")
        layer |= {"data.images": ""} if image_columns(rows, path, None) else {}
        for task in read_tasks(path, changed(settings, layer).data):
            if prompt_of(task) != prompt_of(replace(task, data={"prompt": task.data["prompt"]})):
                raise UsageError(f"The model was never given the column {min(carried_by(task.data))}.")
    return layer


def _kept(name: str, path: str, kind: str, section: str) -> Layer:
    rows = read_rows(path)
    columns = {key.lower() for row in rows for key in row.data}
    paired = kind == "sft" and columns >= {"prompt", "completion"}
    then = "prompt" if paired else next((column for column in PROMPTS_OF_0_1[kind] if column in columns), "")
    if not then and kind != "dpo":
        raise UsageError(
            f"{path} has the columns {', '.join(sorted(columns)):.200}, and it took another for the prompt."
        )
    layer = {f"{section}.answer": "completion" if paired else ""}
    try:
        now = choose_layout(rows, path, kind=kind)
    except UsageError as doubt:
        log.warning(f"Keeping the columns that {name} began with, which may be a misreading. {doubt}")
        now = choose_layout(rows, path, then, "", kind)
        layer[f"{section}.prompt"] = then
    if kind == "tasks" and then not in now.shown:
        raise UsageError(f"It took {then} for the prompt, in place of {' and '.join(now.shown)}.")
    # Where a pair's prompt was left out, its examples now differ from the stored ones.
    return layer if then in now.prompt or not then else layer | {f"{section}.prompt": then}

"""The tools that act on the policy's container. Whatever the policy gets wrong comes back to it as text."""

import re
from collections.abc import Mapping, Sequence

from grpoctl import Sandbox

from .calls import Call
from .summary import COLOUR

Parameters = Mapping[str, str]
AROUND = 4
"""Lines shown on each side of an edit."""


class Mistake(Exception):
    """A call that cannot be carried out."""


class Tools:
    def __init__(self, sandbox: Sandbox, timeout: float, max_output: int) -> None:
        self._sandbox, self._timeout, self._max_output = sandbox, timeout, max_output
        self._history: dict[str, list[bytes | None]] = {}

    def use(self, call: Call) -> tuple[str, bool]:
        """What the policy is shown, and whether the call could be carried out."""
        tools = {"file_editor": self._file_editor, "execute_bash": self._execute_bash, "search": self._search}
        try:
            if call.name not in tools:
                raise Mistake(f"There is no tool {call.name!r}. Use {', '.join(tools)} or finish.")
            return self._clip(tools[call.name](call.parameters)), True
        except (Mistake, OSError) as mistake:  # A broken sandbox raises RunError, which is not the policy's to see.
            return self._clip(f"Error: {mistake}"), False

    def _execute_bash(self, given: Parameters) -> str:
        command = given["command"] if "command" in given and "cmd" not in given else _required(given, "cmd")
        done = self._sandbox.run(["bash", "-c", command.strip()], self._timeout)
        end = f"Stopped after {self._timeout:g} s." if done.timed_out else f"Exit status {done.status}."
        return f"{COLOUR.sub('', done.output).rstrip()}\n{end}".lstrip("\n")

    def _search(self, given: Parameters) -> str:
        term = _required(given, "search_term").strip()
        if not term:
            raise Mistake("search_term is empty.")
        path = self._resolve(given.get("path", "").strip() or ".")
        done = self._sandbox.run(["grep", "-rnIF", "--exclude-dir=.?*", "-e", term, "--", path], self._timeout)
        if done.timed_out:
            raise Mistake("The search took too long. Give a narrower path.")
        return "\n".join(line[:300] for line in done.output.splitlines()) or f"Nothing in {path} contains {term!r}."

    def _file_editor(self, given: Parameters) -> str:
        commands = {
            "view": self._view,
            "create": self._create,
            "str_replace": self._str_replace,
            "insert": self._insert,
            "undo_edit": self._undo_edit,
        }
        command = _required(given, "command").strip()
        if command not in commands:
            raise Mistake(f"command must be one of {', '.join(commands)}.")
        return commands[command](self._resolve(_required(given, "path").strip()), given)

    def _view(self, path: str, given: Parameters) -> str:
        if self._is("-d", path):
            return self._run(
                ["find", path, "-mindepth", "1", "-maxdepth", "2", "-name", ".*", "-prune", "-o", "-print"]
            )
        lines = _lines(self._text(path))
        first, last = 1, len(lines)
        if wanted := given.get("view_range", "").strip():
            numbers = [int(number) for number in re.findall(r"-?\d{1,9}", wanted)]
            if len(numbers) != 2 or not 1 <= numbers[0] <= len(lines) or -1 != numbers[1] < numbers[0]:
                raise Mistake(f"view_range must be [first, last], from 1 to {len(lines)}; last may be -1.")
            first, last = numbers[0], last if numbers[1] == -1 else numbers[1]
        return _numbered(lines, first, last) or f"{path} is empty."

    def _create(self, path: str, given: Parameters) -> str:
        text = _required(given, "file_text").removeprefix("\n")
        if self._is("-e", path):
            raise Mistake(f"{path} exists. Change it with str_replace or insert.")
        self._run(["mkdir", "-p", path.rpartition("/")[0] or "/"])
        self._sandbox.write({path: _encode(text)})
        self._history.setdefault(path, []).append(None)
        return f"Created {path}."

    def _str_replace(self, path: str, given: Parameters) -> str:
        text, old, new = self._text(path), _required(given, "old_str"), given.get("new_str", "")
        if old not in text:  # Models that were trained on R2E-Gym count on its stripping of both.
            old, new = old.strip(), new.strip()
        if "\r\n" in text and "\r" not in old + new:
            old, new = old.replace("\n", "\r\n"), new.replace("\n", "\r\n")
        if not old or text.count(old) != 1:
            raise Mistake(
                f"old_str must occur exactly once in {path}, and occurs {text.count(old) if old else 0} times."
            )
        before, _, after = text.partition(old)
        return self._edit(path, text, before, new, after)

    def _insert(self, path: str, given: Parameters) -> str:
        text, number = self._text(path), _required(given, "insert_line").strip()
        lines = _lines(text)
        if not re.fullmatch(r"[0-9]{1,9}", number) or int(number) > len(lines):
            raise Mistake(f"insert_line must be from 0 to {len(lines)}.")
        before = "".join(line + "\n" for line in lines[: int(number)])
        new = _required(given, "new_str").removeprefix("\n").removesuffix("\n") + "\n"
        return self._edit(path, text, before, new, text[len(before) :])

    def _undo_edit(self, path: str, given: Parameters) -> str:
        if not self._history.get(path):
            raise Mistake(f"file_editor has made no edit to {path}.")
        earlier = self._history[path].pop()
        if earlier is None:
            self._run(["rm", "-f", path])
        else:
            self._sandbox.write({path: earlier})
        return f"Undid the last edit to {path}."

    def _edit(self, path: str, text: str, before: str, new: str, after: str) -> str:
        self._sandbox.write({path: _encode(before + new + after)})
        self._history.setdefault(path, []).append(_encode(text))
        first = before.count("\n") + 1
        shown = _numbered(_lines(before + new + after), max(1, first - AROUND), first + new.count("\n") + AROUND)
        return f"Edited {path}:\n{shown}"

    def _resolve(self, path: str) -> str:
        """The sandbox's own reads and writes follow no links, but an editor should."""
        return self._run(["realpath", "-m", "--", path]).removesuffix("\n")

    def _is(self, test: str, path: str) -> bool:
        return self._sandbox.run(["sh", "-c", f'test {test} "$0"', path], self._timeout).status == 0

    def _text(self, path: str) -> str:
        content = self._sandbox.read(path).get(path) if self._is("-f", path) else None
        if content is None:
            raise Mistake(f"{path} is not a file, or is too large.")
        return content.decode(errors="surrogateescape")

    def _run(self, command: Sequence[str]) -> str:
        done = self._sandbox.run(command, self._timeout)
        if done.status != 0:
            raise Mistake(done.output.strip() or f"{command[0]} failed.")
        return done.output

    def _clip(self, text: str) -> str:
        if len(text) > self._max_output:
            half = self._max_output // 2
            text = f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[len(text) - half :]}"
        return text.encode(errors="replace").decode()


def _required(given: Parameters, name: str) -> str:
    if name not in given:
        raise Mistake(f"The parameter {name} is missing.")
    return given[name]


def _encode(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise Mistake("The text is not valid Unicode.") from error


def _lines(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n") if text else []


def _numbered(lines: list[str], first: int, last: int) -> str:
    return "\n".join(f"{number:6}\t{line}" for number, line in enumerate(lines[first - 1 : last], first))

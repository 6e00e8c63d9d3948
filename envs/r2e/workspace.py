"""The policy's container: hiding the answer in it, and finding what the policy changed."""

from dataclasses import dataclass

from grpoctl import RunError, Sandbox

TESTBED = "/testbed"
SECONDS = 300.0
PATCH_BYTES = 64 << 20
PATCH_FILES = 2000

# The JSON files are left by R2E-Gym's own image builds, and hold the fix and the expected statuses.
_HIDE = """
test -f run_tests.sh -a -d /r2e_tests || { echo it has no /testbed/run_tests.sh or no /r2e_tests; exit 1; }
set -e
rm -rf /r2e_tests r2e_tests run_tests.sh syn_issue.json expected_test_output.json execution_result.json \
    parsed_commit.json modified_files.json modified_entities.json
find . -path ./.venv -prune -o -name .git -prune -exec rm -rf {} +
if command -v git >/dev/null; then
    export GIT_AUTHOR_DATE=2000-01-01T00:00:00Z GIT_COMMITTER_DATE=2000-01-01T00:00:00Z
    git init -q --template= . && mkdir -p .git/info && printf '.venv\\n__pycache__\\n' >.git/info/exclude
    git add -A && git -c user.name=testbed -c user.email= -c gc.auto=0 commit -q --allow-empty -m 'Starting point'
fi
"""
_LISTING = "/tmp/.listing"
_LIST = f"""rm -rf {_LISTING}; mkdir -p /tmp
find . -mindepth 1 -type d '(' -name '.*' -o -name __pycache__ ')' -prune -o -type f -printf '%C@ %s %P\\0' >{_LISTING}
"""


@dataclass(frozen=True)
class Changes:
    written: dict[str, bytes]
    deleted: list[str]


class Workspace:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        done = sandbox.run(["bash", "-c", _HIDE], SECONDS)
        if done.status != 0:
            raise RunError(f"The image is not laid out as R2E-Gym's are: {done.output.strip()[-500:]}")
        self.original = self._stamps()
        if not self.original:
            raise RunError(f"Found no files in {TESTBED}. The image needs GNU find.")

    def changes(self) -> Changes:
        """The policy controls the tools that this uses, but can only lose its own work by breaking them."""
        now = self._stamps()
        if not now:
            return Changes({}, [])
        changed = sorted((stamp[1], path) for path, stamp in now.items() if self.original.get(path) != stamp)
        written: dict[str, bytes] = {}
        left = PATCH_BYTES
        for size, path in changed[:PATCH_FILES]:
            if size <= left and (content := self._sandbox.read(path).get(path)) is not None:
                written[path] = content
                left -= len(content)
        return Changes(written, sorted(self.original.keys() - now.keys()))

    def _stamps(self) -> dict[str, tuple[str, int]]:
        """Each file's time of last change, which cannot be set back, and its size."""
        self._sandbox.run(["bash", "-c", _LIST], SECONDS)
        listing = self._sandbox.read(_LISTING).get(_LISTING, b"").decode(errors="surrogateescape")
        self._sandbox.run(["rm", "-f", _LISTING], SECONDS)
        entries = (entry.split(" ", 2) for entry in listing.split("\0"))
        return {entry[2]: (entry[0], int(entry[1])) for entry in entries if _is_sound(entry)}


def _is_sound(entry: list[str]) -> bool:
    if len(entry) != 3 or not entry[1].isdecimal() or len(entry[1]) > 20:
        return False
    *folders, name = entry[2].split("/")
    return name not in ("", ".", "..") and all(folder and not folder.startswith(".") for folder in folders)

"""The commits by which a run's checkpoints and episodes reached the Hub."""

from dataclasses import astuple, dataclass

from .home import Home

COLUMNS = "run, step, repo, repo_type, folder, commit_id, created_at"


@dataclass(frozen=True)
class Push:
    """A commit to the Hub. `repo_type` is `model`, `space` or `dataset`. `folder` is empty for a repository's top."""

    run: str
    step: int
    repo: str
    repo_type: str
    folder: str
    commit_id: str
    created_at: str


def record_push(home: Home, push: Push) -> None:
    with home.transaction() as db:
        db.execute(f"INSERT INTO push_records ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?)", astuple(push))


def read_pushes(home: Home, run: str) -> list[Push]:
    """A run's pushes, oldest first."""
    rows = home.db.execute(f"SELECT {COLUMNS} FROM push_records WHERE run = ? ORDER BY id", [run])
    return [Push(*row) for row in rows]

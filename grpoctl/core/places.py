"""Where the home is."""

import os
from pathlib import Path

IMAGES = "images"


def home_path() -> Path:
    return Path(os.environ.get("GRPOCTL_HOME") or "artifacts").expanduser().resolve()

"""The manual's pages, and what stands in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]
WRITTEN = [page for page in PAGES if not page.startswith("docs/reference/")]
GUIDES = [page for page in WRITTEN if page not in ("docs/measurements.md", "docs/architecture.md")]
FENCED = re.compile(r"^```(.*)\n((?s:.*?))^```$", re.MULTILINE)


def fenced(page):
    """Each block's language and text."""
    return FENCED.findall((ROOT / page).read_text())


def blocks(page, language):
    return [text for kind, text in fenced(page) if kind == language]


def prose(page):
    return FENCED.sub("", (ROOT / page).read_text())


def commands(block):
    return [line for line in block.replace("\\\n", "").splitlines() if line and not line.startswith("#")]

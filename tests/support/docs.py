"""The examples in a Markdown page."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def code_blocks(page, language):
    """The text of each fenced block of this language, in order. `page` is relative to the root."""
    fences = re.findall(r"^```(\S*)\n(.*?)^```$", (ROOT / page).read_text(), re.M | re.S)
    return [text for named, text in fences if named == language]

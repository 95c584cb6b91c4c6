"""The table of forms in docs/verification.md."""

import re
from functools import cache
from pathlib import Path

DOCUMENT = Path(__file__).parents[2] / "docs" / "verification.md"
UNCONFIRMED = "written sources alone"


@cache
def listed_forms():
    """Each form, with the foreign kernel that confirms it, or None."""
    section = DOCUMENT.read_text().partition("\n## Forms\n")[2].partition("\n## ")[0]
    rows = re.findall(rf"^\| `([^`]+)` \| (?:`([\w-]+)`|{UNCONFIRMED}) \|$", section, re.MULTILINE)
    assert len(rows) == len(dict(rows)) == section.count("\n| `"), "a row is malformed or repeated"
    return {form: kernel or None for form, kernel in rows}


def confirmed_by(kernel):
    return {form for form, confirming in listed_forms().items() if confirming == kernel}

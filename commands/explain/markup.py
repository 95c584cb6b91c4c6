"""HTML in which every string is text, unless it was made here."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from typing import Any


class Markup(str):
    """HTML that is safe as it stands."""


def join(content: Any) -> Markup:
    """Flatten markup, text, numbers and iterables of them. None and False stand for nothing."""
    if isinstance(content, Markup):
        return content
    if content is None or content is False:
        return Markup()
    if isinstance(content, Iterable) and not isinstance(content, str):
        return Markup("".join(map(join, content)))
    return Markup(escape(str(content), quote=False))


def tag(selector: str, *content: Any, **attributes: Any) -> Markup:
    """`selector` is a name with classes, as in "div.card.wide". It must hold none of a user's text."""
    name, *classes = selector.split(".")
    attributes = {"class": " ".join(classes) or None, **attributes}
    pairs = "".join(
        f' {key.replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{pairs}>{join(content)}</{name}>")

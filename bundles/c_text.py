"""C's literals. Text from users reaches the C only through `prefix` and `string`."""

from __future__ import annotations

import re
from collections.abc import Iterable


def prefix(name: str) -> str:
    """Return what the bundle's files and symbols start with."""
    ascii_name = re.sub(r"[^\x00-\x7f]", lambda letter: f"u{ord(letter[0]):04x}", name)
    return "attnc_" + re.sub(r"\W", "_", ascii_name)


def string(text: str) -> str:
    """Return a literal of the text's UTF-8. It also holds no trigraph, and nothing that ends a comment."""
    plain = rb"[A-Za-z0-9 _.,:;+=<>()\[\]{}-]"
    data = text.encode(errors="surrogatepass")
    return '"' + "".join(chr(b) if re.fullmatch(plain, bytes([b])) else f"\\{b:03o}" for b in data) + '"'


def braces(values: Iterable[object]) -> str:
    return "{" + (", ".join(map(str, values)) or "0") + "}"

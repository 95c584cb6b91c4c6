"""The order of interleaved block scales. It imports no MLIR, as what writes a cache uses it too."""

from __future__ import annotations

from typing import Any

INTERLEAVED_TOKENS = 4


def interleaved(token: Any, block: Any, count: int) -> tuple[Any, Any]:
    """Return the token and the entry at which a scale lies, of `count` a token. Any integers will do.

    Four tokens' scales for one block are adjacent, and such groups fill the four tokens' rows in turn.
    """
    place = block * INTERLEAVED_TOKENS + token % INTERLEAVED_TOKENS
    return token - token % INTERLEAVED_TOKENS + place // count, place % count

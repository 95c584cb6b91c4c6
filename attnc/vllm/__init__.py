"""vLLM's plugin, which gives it `attention_backend="ATTNC"`. See docs/serving.md.

Every vLLM process imports this, whatever its backend, so it imports nothing until attnc is chosen.
"""

from __future__ import annotations

from typing import Any

__all__: list[str] = []

NAME = "ATTNC"


def register() -> Any:
    """Return vLLM's name for the backend, having added it if it is new."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    # Earlier releases take no new names, and must still start.
    if NAME not in AttentionBackendEnum.__members__ and hasattr(AttentionBackendEnum, "register"):
        member = AttentionBackendEnum.register(NAME, f"{__name__}._choice.AnyBackend")
        # A spawned engine reads its configuration before it loads the plugins.
        member.__reduce_ex__ = lambda protocol: (register, ())
    return AttentionBackendEnum.__members__.get(NAME)

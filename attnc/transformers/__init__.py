"""Importing this module gives Transformers `attn_implementation="attnc"`. See docs/frameworks.md."""

from __future__ import annotations

from .._extras import require

require("transformers", "5.17")
require("torch", "2.10")

from transformers import AttentionInterface, AttentionMaskInterface

from . import _attention, _continuous, _hooks, _masks

__all__: list[str] = []

AttentionInterface.register(_hooks.NAME, _attention.attention)
AttentionInterface.register(_hooks.PAGED_NAME, _continuous.attention)
AttentionMaskInterface.register(_hooks.NAME, _masks.make_mask)
_hooks.install()

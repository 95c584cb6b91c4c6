"""Recognizes the commonest of Transformers' masks: a band of distances, perhaps within documents."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers import masking_utils

from .. import masks

_BOTH = masking_utils.and_masks().__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_AROUND = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_DOCUMENTS = masking_utils.packed_sequence_mask_function(None).__code__


class Band(NamedTuple):
    """A query sees from `left` positions before its own to `right` after. None lifts a side."""

    left: int | None = None
    right: int | None = None
    ids: tuple[Tensor, ...] = ()  # each numbers the documents, [batch, positions]

    @property
    def mask(self) -> Callable[..., Any] | None:
        """It leaves the documents out."""
        return None if self.left is self.right is None else masks.sliding_window(self.left, self.right)


def band_of(function: Any) -> Band | None:
    if function is masking_utils.causal_mask_function:
        return Band(right=0)
    if function is masking_utils.bidirectional_mask_function:
        return Band()
    code = getattr(function, "__code__", None)
    if not any(code is known for known in (_BOTH, _WINDOW, _AROUND, _DOCUMENTS)):
        return None
    held = function.__closure__[0].cell_contents
    if code is _DOCUMENTS:
        return Band(ids=(held,))
    if code is not _BOTH:
        is_usable = type(held) is int and held > 0
        return (Band(held - 1) if code is _WINDOW else Band(held, held)) if is_usable else None
    parts = [band for each in held if (band := band_of(each)) is not None]
    if len(parts) < len(held):
        return None
    left, right = (min((x[side] for x in parts if x[side] is not None), default=None) for side in (0, 1))  # type: ignore[type-var]
    return Band(left, right, tuple(ids for part in parts for ids in part.ids))  # type: ignore[arg-type]

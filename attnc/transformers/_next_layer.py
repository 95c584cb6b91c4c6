"""The short path of a layer whose call differs from the last layer's only in its addresses.

At small batches a model waits for the host, which runs each layer's code with cold caches.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import is_
from typing import Any

import torch
from torch import Tensor

from attnc.runtime.arrays import TMA_ALIGNMENT

_OWN = ("q", "k", "v", "sinks")  # each layer has its own. They are a call's first arrays


class NextLayer:
    """It lives as long as the mask of one forward pass, and keeps no layer's own tensors."""

    _traits: tuple[Any, ...] | None = None

    def keep(
        self,
        traits: tuple[Any, ...],
        keywords: dict[str, Any],
        tensors: tuple[Tensor, ...],
        arrays: dict[str, Any],
        launch: Callable[..., Tensor | None],
        addresses: list[int],
    ) -> None:
        """`tensors` are the layer's own, as the model gave them. `traits` and `keywords` decide the rest."""
        count, own = len(tensors), [*map(Tensor.data_ptr, tensors)]
        is_uncopied = (*arrays,)[:count] == _OWN[:count] and addresses[:count] == own  # autocast makes copies
        if not is_uncopied or any(each % TMA_ALIGNMENT for each in own):
            return
        sizes, strides = [[*x.shape] for x in tensors], [[*x.stride()] for x in tensors]
        # They also check the types, the devices, and modes such as autocast.
        guards = torch._C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
        )
        self._are_alike, self._launch, self._addresses = guards.check, launch, addresses[count:]
        self._traits, self._values, self._held = traits, [*keywords.values()], [*arrays.values()][count:]

    def attend(
        self, traits: tuple[Any, ...], keywords: dict[str, Any], tensors: tuple[Tensor, ...]
    ) -> Tensor | None:
        if (
            traits != self._traits
            or not all(map(is_, keywords.values(), self._values))
            or not self._are_alike(*tensors)
        ):
            return None
        own = [*map(Tensor.data_ptr, tensors)]
        if (own[0] | own[1] | own[2] | own[-1]) % TMA_ALIGNMENT:
            return None
        return self._launch(tensors[0], *own, *self._addresses)

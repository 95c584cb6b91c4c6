"""A model's mask: a function for the kernels, and a tensor for any code that uses it as one."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from attnc.compiler.lang.tables import broadcasting

from .. import masks
from ..errors import TraceError
from ..torch import _materialized, _recording
from ..torch._packing import Packed
from . import _documents
from ._bands import Band, band_of
from ._next_layer import NextLayer

# Methods that read no element.
_ABOUT_SHAPE = (
    *("size", "dim", "ndimension", "numel", "__len__", "stride", "storage_offset", "is_contiguous"),
    *("is_floating_point", "is_complex", "is_conj", "is_neg", "is_inference", "_is_view", "untyped_storage"),
)


class Pattern:
    """What Transformers asked a mask to be. It is recorded once, for all the layers of one forward pass."""

    def __init__(self, request: dict[str, Any], window: int | None, may_wait: bool) -> None:
        self.request = request  # the arguments of `masking_utils.eager_mask`
        self.window = (
            window  # given if the function is causal within so many positions, and no more than that
        )
        self.padding: Tensor | None = request["attention_mask"]
        self.q_offset, self.kv_offset = request["q_offset"], request["kv_offset"]
        self.shape = (request["batch_size"], 1, request["q_length"], request["kv_length"])
        self.function = request["mask_function"]
        self.is_causal = self.function is masking_utils.causal_mask_function
        self.is_full = self.function is masking_utils.bidirectional_mask_function
        is_eager = not torch.compiler.is_compiling() and type(torch.empty(0)) is Tensor
        self.band = band_of(self.function) if is_eager else None
        self.unpacked = vars(_documents.unpacked).pop("positions", None) if is_eager else None
        real: list[Tensor] = []
        if self.padding is not None:
            padding = masking_utils.prepare_padding_mask(self.padding, self.shape[3], self.kv_offset)
            # One sequence is seldom padded, and asking takes less time than finding its extents.
            if self.shape[0] == 1 and may_wait and not is_tracing(padding) and padding.cpu().all():
                self.padding = None
            else:
                real = [padding[:, None], *_materialized.extents(padding)]
                self.function = masks.all_of(self.function, _without_padding(*real))
        self.recording: Packed | None = None
        if self.band is not None and not self.band.ids and (real or not self.is_full):
            text, order, integers, floats = _recorded_band(self.band, real[0].dtype if real else None)
            self.recording = text, [real[number] for number in order], integers, floats
        elif real or not self.is_full:
            self.recording = _recording.record("mask", self.function)
        # The last layer's markers of documents, and their offsets if they make a ragged batch.
        self.ragged: tuple[list[Any], Tensor | None] | None = None
        self.ready: tuple[Any, ...] | None = None  # the last layer's recording and device, and its options
        # The last layer's markers of documents, and the recording that also keeps those apart.
        self.packed: tuple[list[Any], Packed | None] | None = None
        self.next_layer = NextLayer()
        # Once this exists it may have been edited, so it is the mask from then on.
        self.tensor: Tensor | None = None

    def as_tensor(self) -> Tensor:
        if self.tensor is None:
            self.tensor = masking_utils.eager_mask(**self.request)
        return self.tensor


class Mask(Tensor):
    """Eager attention's additive mask, the one form that every model takes, computed on first use."""

    pattern: Pattern

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        if name == "__get__" or name in _ABOUT_SHAPE:
            with torch._C.DisableTorchFunctionSubclass():
                answer = function(*args, **kwargs)
            if not isinstance(answer, Tensor) or function.__self__.__name__ == "_base":  # Dynamo asks that
                return answer
        # A model that is spread over devices moves its mask to each.
        if name == "to" and isinstance(args[0], Mask) and args[0].pattern.tensor is None:
            probe = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
            moved = probe.to(*filled(args[1:]), **kwargs)
            if moved.dtype == probe.dtype and not kwargs.get("copy"):
                return args[0] if moved.device == probe.device else _lazy(args[0].pattern, moved.device)
        return function(*filled(args), **{key: filled(value) for key, value in kwargs.items()})


def filled(value: Any) -> Any:
    """Replace masks by ordinary tensors."""
    if isinstance(value, Mask):
        return value.pattern.as_tensor().to(value.device)
    if type(value) in (tuple, list):
        return type(value)([filled(item) for item in value])
    return value


def _lazy(pattern: Pattern, device: Any) -> Tensor:
    # Whatever reads this memory without asking the class gets NaN, and not a plausible mask.
    memory = torch.full((), torch.nan, dtype=pattern.request["dtype"], device=device).expand(pattern.shape)
    mask = memory.as_subclass(Mask)
    mask.pattern = pattern
    return mask


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    use_vmap: bool = False,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    **_: Any,
) -> Tensor:
    """The function that Transformers' `AttentionMaskInterface` calls."""
    # A static cache's length is a tensor, which the cache raises in place before the layer attends.
    q_offset, kv_offset = [
        offset.reshape(()).clone() if isinstance(offset, Tensor) else offset
        for offset in (q_offset, kv_offset)
    ]
    request = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "dtype": dtype,
        "device": device,
        "use_vmap": use_vmap,
    }
    if attention_mask is not None and attention_mask.ndim != 2:
        return masking_utils.eager_mask(**request)
    try:
        pattern = Pattern(request, local_size if allow_is_causal_skip else None, allow_is_causal_skip)
    except TraceError:  # PyTorch can run functions that attnc cannot compile
        return masking_utils.eager_mask(**request)
    if torch.compiler.is_dynamo_compiling() or type(torch.empty(0)) is Tensor:
        return _lazy(pattern, device)
    # `torch.export` traces with a subclass of its own, which cannot be given a second one.
    mask = masking_utils.eager_mask(**request)
    if not mask.is_inference():  # such a tensor does not count its edits
        mask.pattern, mask.version_when_made = pattern, mask._version
    return mask


def pattern_of(mask: Any) -> Pattern | None:
    """Return the pattern of a mask that `make_mask` made, unless its elements may have been changed."""
    if isinstance(mask, Mask):
        return mask.pattern if mask.pattern.tensor is None else None
    if not torch.compiler.is_dynamo_compiling() and hasattr(mask, "version_when_made"):
        return mask.pattern if mask._version == mask.version_when_made else None
    return None


@lru_cache(maxsize=64)
def _recorded_band(band: Band, padding: torch.dtype | None) -> tuple[str, list[int], list[int], list[float]]:
    """Each step has this recording. Its tensors are given as places among `_without_padding`'s."""
    functions, real = [band.mask] if band.mask else [], []
    if padding is not None:
        real = [torch.empty(1, 1, 2, dtype=padding), *(torch.empty(2, dtype=torch.int32) for _ in range(3))]
        functions.append(_without_padding(*real))
    text, tensors, integers, floats = _recording.record("mask", masks.all_of(*functions))
    return text, [[*map(id, real)].index(id(tensor)) for tensor in tensors], integers, floats


def _without_padding(real: Tensor, start: Tensor, run: Tensor, end: Tensor) -> Callable[..., Any]:
    """`real` is `[batch, 1, positions]`. Its extents decide every tile but those with an edge or a hole."""
    # Read as if by query too, it needs no summary of its tiles, which would be a second launch in each layer.
    pairs = broadcasting(real)

    def mask(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return (kv_idx >= start[b]) & (kv_idx < end[b]) & ((kv_idx >= run[b]) | pairs[b, q_idx, kv_idx])

    return mask

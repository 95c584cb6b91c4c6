"""Q, K and V as whole-sequence matrices, and the three things a program does with them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from attnc.errors import shown

from ..graph import KEYS, QUERIES
from .lines import trace_error
from .value import Value, cast, describe_shape, lookup, make

COLUMN_MULTIPLE = 8  # 16 bytes of a 16-bit type, the unit that TMA addresses


@dataclass(frozen=True, repr=False)
class Operand:
    """Columns of one head's Q, K or V: a row for each token."""

    _array: str
    _rows: int
    _dtype: str
    _stored: str
    _depth: int
    _start: int
    depth: int
    _block: int | None = None  # columns that share one of a token's `kv_scales`
    _transposed: bool = False

    @property
    def T(self) -> Operand:
        return replace(self, _transposed=not self._transposed)

    def __getitem__(self, index: Any) -> Operand:
        sliced = isinstance(index, tuple) and len(index) == 2 and all(isinstance(i, slice) for i in index)
        if not sliced or index[0] != slice(None) or self._transposed:
            raise trace_error(f"{self} can be sliced only by columns", f"write {self._array}[:, start:stop]")
        start, stop, step = index[1].indices(self.depth)
        if step != 1 or stop <= start or start % COLUMN_MULTIPLE or stop % COLUMN_MULTIPLE:
            raise trace_error(
                f"columns {start}:{stop}:{step} of {self} cannot be loaded",
                f"take adjacent columns, from and to multiples of {COLUMN_MULTIPLE}",
            )
        return replace(self, _start=self._start + start, depth=stop - start)

    def __matmul__(self, other: Any) -> Value:
        keys = isinstance(other, Operand) and other._rows == KEYS and other._transposed
        if self._rows != QUERIES or self._transposed or not keys:
            raise trace_error(f"cannot multiply {self} by {shown(other)}", "write q @ k.T")
        if self.depth != other.depth:
            raise trace_error(
                f"{self} is {self.depth} deep and {other} is {other.depth} deep", "slice them to one depth"
            )
        product = make("contract", (self._load(), other._load()), "f32", (QUERIES, KEYS))
        return self._dequantize(other._dequantize(product))

    def _not_elementwise(self, *_: Any) -> Value:
        raise trace_error(
            f"{self} can only be sliced and multiplied with @", "compute on the product: (q @ k.T) * at.scale"
        )

    __mul__ = __rmul__ = __truediv__ = __add__ = __radd__ = __sub__ = __rsub__ = __neg__ = _not_elementwise

    def _load(self) -> Value:
        attrs = {"array": self._array, "start": self._start, "depth": self._depth, "stored": self._stored}
        if self._block is not None:
            attrs |= {"scales": "kv_scales", "block": self._block}
        return make("operand", (), self._dtype, (self._rows, self.depth), **attrs)

    def _dequantize(self, product: Value) -> Value:
        if self._stored != "e4m3" or self._block is not None:
            return product
        head = make("head", (), "i32", (QUERIES, 1)) if self._rows == QUERIES else make("kv_head", (), "i32")
        return product * lookup(f"{self._array}_scale", "f32", (head,))

    def __repr__(self) -> str:
        return self._array + (".T" if self._transposed else "")


def whole_operand(
    array: str, rows: int, depth: int, dtype: str, stored: str, block: int | None = None
) -> Operand:
    return Operand(array, rows, dtype, stored, depth, 0, depth, block)


def _pairwise(thing: Any, what: str) -> Value:
    value = cast(thing, "f32")
    if value.node.shape != (QUERIES, KEYS):
        raise trace_error(
            f"{what} have shape {describe_shape(value.node.shape)}, not [queries, keys]",
            "compute them from q @ k.T",
        )
    return value


def mix(weights: Value, values: Any) -> Value:
    if not isinstance(values, Operand) or values._rows != KEYS or values._transposed:
        raise trace_error(f"cannot multiply weights by {shown(values)}", "write weights @ v")
    args = (_pairwise(weights, "the weights"), values._load())
    return values._dequantize(make("mix", args, "f32", (QUERIES, values.depth)))


def softmax(scores: Any, sink: Any = None) -> Value:
    """Normalize over the keys. `sink` is one more logit in the denominator, or None."""
    args = [_pairwise(scores, "the scores")]
    if sink is not None:
        args.append(cast(sink, "f32"))
        if args[1].node.shape[1] != 1:
            raise trace_error("the sink depends on the key", "give one logit for each query, such as at.sink")
    return make("softmax", args, "f32", (QUERIES, KEYS))

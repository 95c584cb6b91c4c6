"""Reverse-mode differentiation of NumPy code in float64, so that checking gradients needs no PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

Function = Callable[..., Any]

# For each argument, the derivative by it, from the result and all the arguments.
_SLOPES: dict[Any, tuple[Function, ...]] = {
    np.add: (lambda y, a, b: 1, lambda y, a, b: 1),
    np.subtract: (lambda y, a, b: 1, lambda y, a, b: -1),
    np.multiply: (lambda y, a, b: b, lambda y, a, b: a),
    np.divide: (lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    np.power: (lambda y, a, b: b * a ** (b - 1), lambda y, a, b: y * np.log(a)),
    np.maximum: (lambda y, a, b: (a > b) + (a == b) / 2, lambda y, a, b: (b > a) + (a == b) / 2),
    np.minimum: (lambda y, a, b: (a < b) + (a == b) / 2, lambda y, a, b: (b < a) + (a == b) / 2),
    np.negative: (lambda y, x: -1,),
    np.absolute: (lambda y, x: np.where(x < 0, -1, 1),),
    np.exp: (lambda y, x: y,),
    np.exp2: (lambda y, x: y * np.log(2),),
    np.log: (lambda y, x: 1 / x,),
    np.log2: (lambda y, x: 1 / (x * np.log(2)),),
    np.sqrt: (lambda y, x: 0.5 / y,),
    np.tanh: (lambda y, x: 1 - y * y,),
    np.sin: (lambda y, x: np.cos(x),),
    np.cos: (lambda y, x: -np.sin(x),),
}
_STEPS = (np.floor, np.ceil, np.rint, np.sign)
_order = count()


class Taped(NDArrayOperatorsMixin):
    """An array that remembers how it was made. `products`, if it is set, rounds both sides of each `@`."""

    def __init__(self, value: Any, *inputs: tuple[Any, Function], products: Function | None = None) -> None:
        """Each input comes with the function from this array's gradient to its own."""
        self.value, self.order = np.asarray(value, np.float64), next(_order)
        self.inputs = [(each, back) for each, back in inputs if isinstance(each, Taped)]
        self.products: Function | None = products or next(
            (each.products for each, _ in self.inputs if each.products), None
        )
        self.shape, self.ndim = self.value.shape, self.value.ndim

    def __len__(self) -> int:
        return len(self.value)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, out: Any = None) -> Any:
        if ufunc is np.matmul:
            return _product(*args)
        values = [plain(arg) for arg in args]
        result = ufunc(*values)
        if result.dtype == bool or ufunc in _STEPS:
            return result

        def back(slope: Function) -> Function:
            # What does not reach the result has no gradient, even where its slope is infinite.
            return lambda gradient: np.where(gradient == 0, 0, gradient * slope(result, *values))

        return Taped(result, *zip(args, map(back, _SLOPES[ufunc]), strict=True))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _FUNCTIONS[function](*args, **kwargs)

    def __getitem__(self, index: Any) -> Taped:
        def back(gradient: np.ndarray) -> np.ndarray:
            np.add.at(whole := np.zeros(self.shape), index, gradient)
            return whole

        return Taped(self.value[index], (self, back))

    def reshape(self, *shape: int) -> Taped:
        return Taped(self.value.reshape(*shape), (self, lambda gradient: gradient.reshape(self.shape)))

    def swapaxes(self, first: int, second: int) -> Taped:
        return Taped(self.value.swapaxes(first, second), (self, lambda x: x.swapaxes(first, second)))

    @property
    def T(self) -> Taped:
        return self.swapaxes(-1, -2)

    def sum(self, axis: int, keepdims: bool = False) -> Taped:
        return self._reduced(self.value.sum(axis, keepdims=True), np.ones(self.shape), axis, keepdims)

    def mean(self, axis: int, keepdims: bool = False) -> Any:
        return self.sum(axis, keepdims) / self.shape[axis]

    def max(self, axis: int, keepdims: bool = False) -> Taped:
        """As in PyTorch, equal maxima share the gradient."""
        result = self.value.max(axis, keepdims=True, initial=-np.inf)
        chosen = self.value == result
        return self._reduced(result, chosen / np.maximum(chosen.sum(axis, keepdims=True), 1), axis, keepdims)

    def _reduced(self, result: np.ndarray, slopes: np.ndarray, axis: int, keepdims: bool) -> Taped:
        kept = result if keepdims else result.squeeze(axis)
        return Taped(kept, (self, lambda gradient: gradient.reshape(result.shape) * slopes))

    def rounded(self, rounding: Function) -> Taped:
        """Round its gradient too, as converting to a narrower type and back does."""
        return Taped(rounding(self.value), (self, rounding))


def plain(thing: Any) -> Any:
    return thing.value if isinstance(thing, Taped) else thing


def _product(left: Any, right: Any) -> Taped:
    left, right = (each if isinstance(each, Taped) else Taped(each) for each in (left, right))
    rounded = left.products or right.products or (lambda values: values)
    a, b = rounded(left.value), rounded(right.value)
    return Taped(
        a @ b,
        (left, lambda gradient: rounded(rounded(gradient) @ b.swapaxes(-1, -2))),
        (right, lambda gradient: a.swapaxes(-1, -2) @ rounded(gradient)),
    )


def _where(condition: Any, chosen: Any, other: Any) -> Taped:
    return Taped(
        np.where(condition, plain(chosen), plain(other)),
        (chosen, lambda gradient: np.where(condition, gradient, 0)),
        (other, lambda gradient: np.where(condition, 0, gradient)),
    )


def _concatenate(parts: Sequence[Any], axis: int = 0) -> Taped:
    ends = np.cumsum([part.shape[axis] for part in parts])

    def back(number: int) -> Function:
        return lambda gradient: np.split(gradient, ends, axis)[number]

    joined = np.concatenate([plain(part) for part in parts], axis)
    return Taped(joined, *((part, back(number)) for number, part in enumerate(parts)))


_FUNCTIONS: dict[Any, Function] = {
    np.where: _where,
    np.concatenate: _concatenate,
    np.stack: lambda parts: _concatenate([part[None] for part in parts]),
    np.amax: Taped.max,
    np.zeros_like: lambda like: np.zeros(like.shape),
}


def gradients(outputs: Sequence[Any], d_outputs: Sequence[Any], inputs: Sequence[Taped]) -> list[np.ndarray]:
    """Return the gradient, by each input, of the sum of the outputs' products with `d_outputs`."""
    pending: dict[int, tuple[Taped, np.ndarray]] = {}

    def add(array: Taped, gradient: np.ndarray) -> None:
        gradient = gradient.sum(tuple(range(gradient.ndim - array.ndim)))
        gradient = gradient.sum(tuple(np.flatnonzero(np.equal(array.shape, 1))), keepdims=True)
        pending[array.order] = array, gradient + pending.get(array.order, (array, 0))[1]

    for output, gradient in zip(outputs, d_outputs, strict=True):
        if isinstance(output, Taped):
            add(output, np.broadcast_to(gradient, output.shape))
    found = {}
    while pending:
        array, gradient = pending.pop(max(pending))
        if not array.inputs:
            found[array.order] = gradient
        for each, back in array.inputs:
            add(each, np.asarray(back(gradient)))
    return [found.get(array.order, np.zeros(array.shape)) for array in inputs]

"""`ld`, `st`, `atom` and `red`, in every state space."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .. import undefined
from ..arithmetic.formula import Function, numpy_type
from ..errors import IllegalInstruction, Misaligned, OutOfBounds, Unsupported
from ..lanes import ALL_LANES, LANE_IDS, Array, Lanes, lanes_of
from ..machine import Cta, Warp
from ..memory import LOCAL_WINDOW, PARAM_WINDOW, SHARED_WINDOW, WINDOW_MASK
from ..operands import Binder, Qualifiers, Run, Value, elements
from ..ordering import join
from ..ptx import type_bits
from ..shared_memory import OFFSET_MASK, RANK_SHIFT, Cells, cells_at
from .registry import instruction, no_effect

SCOPES = ("cta", "cluster", "gpu", "sys")
_SPACES = {
    "global": "global",
    "const": "global",
    "shared": "shared",
    "shared::cta": "shared",
    "shared::cluster": "cluster",
    "param": "param",
    "param::entry": "param",
    "local": "local",
}
_WINDOWS = {SHARED_WINDOW: "cluster", PARAM_WINDOW: "param", LOCAL_WINDOW: "local"}
_CACHE_HINTS = r"nc|ca|cg|cs|lu|cv|wb|wt|L[12]::(?:evict_\w+|no_allocate|cache_hint|\d+B)"
_ATOMICS: dict[str, Function] = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


class _Target(NamedTuple):
    """Lanes whose addresses are in the same memory. `cta` is set for shared memory."""

    space: str
    cta: Cta | None
    lanes: Lanes
    addresses: Array


class _Order(NamedTuple):
    """The memory order of a strong access."""

    acquires: bool
    releases: bool


def skip_cache_hints(qualifiers: Qualifiers) -> int:
    """Consume the hints, and return how many operands they add."""
    policy = "L2::cache_hint" in qualifiers.left
    while qualifiers.matching(_CACHE_HINTS):
        pass
    return int(policy)


def _space(qualifiers: Qualifiers) -> str | None:
    return _SPACES.get(qualifiers.take(*_SPACES) or "")


def _order(qualifiers: Qualifiers, default: str = "weak") -> _Order | None:
    """None stands for a weak access."""
    qualifiers.take(*SCOPES)
    name = qualifiers.take("weak", "volatile", "relaxed", "acquire", "release", "acq_rel") or default
    return None if name == "weak" else _Order(name in ("acquire", "acq_rel"), name in ("release", "acq_rel"))


def _targets(warp: Warp, lanes: Lanes, space: str | None, address: Value) -> Iterator[_Target]:
    addresses = address.array(warp, lanes)
    if space in ("global", "param", "local"):
        yield _Target(space, None, lanes, addresses)
        return
    keys = addresses >> RANK_SHIFT
    if space is None:
        windows = addresses & WINDOW_MASK
        keys = np.where(windows == SHARED_WINDOW, keys, windows >> RANK_SHIFT)
    distinct = set(keys.tolist())
    for key in sorted(distinct):
        some, own = lanes, addresses
        if len(distinct) > 1:
            some, own = lanes_of(int((1 << LANE_IDS[lanes.index][keys == key]).sum())), addresses[keys == key]
        where = space or _WINDOWS.get(key << RANK_SHIFT & WINDOW_MASK, "global")
        if where in ("shared", "cluster"):
            cta, _ = warp.shared_at(key << RANK_SHIFT & ALL_LANES, remote=where == "cluster")
            yield _Target("shared", cta, some, own & OFFSET_MASK)
        else:
            yield _Target(where, None, some, own if where == "global" else own & ALL_LANES)


def check_aligned(addresses: Array, width: int, space: str) -> None:
    if np.count_nonzero(addresses & (width - 1)):
        address = addresses[addresses % width != 0][0]
        raise Misaligned(f"{space} address {address:#x} is not a multiple of {width}")


def _byte_index(target: _Target, width: int, size: int) -> Array:
    if int(target.addresses.max()) + width > size:
        raise OutOfBounds(
            f"{target.space} address {target.addresses.max()} is outside the {size} bytes there"
        )
    index: Array = target.addresses.astype(np.intp)[:, None] + np.arange(width)
    return index


def _synchronize(warp: Warp, cta: Cta, cells: Cells, order: _Order, *, writes: bool) -> None:
    """A strong access to shared memory: a reader learns what the variable's writers released."""
    cta.shared.update(cells.footprint, warp.access(), warp.clock, writes=writes)
    for offset in set((cells.index * cells.width).tolist()):
        published = cta.shared.published.setdefault(offset, warp.cluster.agents.clock())
        if writes:
            join(published, warp.fences.send(releases=order.releases, across_ctas=cta is not warp.cta))
        else:
            warp.fences.receive(published, acquires=order.acquires)
    if writes:
        warp.advance_clock()


def _read(warp: Warp, target: _Target, width: int, order: _Order | None) -> tuple[Array, Array | None]:
    if target.cta:
        shared, cells = target.cta.shared, cells_at(target.addresses, width)
        if order:
            _synchronize(warp, target.cta, cells, order, writes=False)
        else:
            shared.read(cells.footprint, warp.access(), warp.clock)
        data, marks = shared.get(cells)
        return data, undefined.read_by(marks, warp.statement)
    check_aligned(target.addresses, width, target.space)
    if target.space == "global":
        warp.touch_global(target.addresses, width, write=False)
        return warp.grid.memory.gather(target.addresses, width), None
    if target.space == "param":
        return warp.grid.parameters[_byte_index(target, width, len(warp.grid.parameters))], None
    where = LANE_IDS[target.lanes.index, None], _byte_index(target, width, warp.local.shape[1])
    return warp.local[where], undefined.read_by(warp.local_marks[where], warp.statement)


def _write(warp: Warp, target: _Target, data: Array, marks: Array | None, order: _Order | None) -> None:
    width = data.shape[1]
    if target.cta:
        shared, cells = target.cta.shared, cells_at(target.addresses, width)
        if order:
            _synchronize(warp, target.cta, cells, order, writes=True)
        else:
            shared.write(cells, warp.access(), warp.clock, data)
        shared.put(cells, data, marks)
        return
    check_aligned(target.addresses, width, target.space)
    if target.space == "global":
        warp.require_defined(marks, "is stored to global memory")
        warp.touch_global(target.addresses, width, write=True)
        warp.grid.memory.scatter(target.addresses, data)
        warp.cluster.idle_iterations = 0
    elif target.space == "local":
        where = LANE_IDS[target.lanes.index, None], _byte_index(target, width, warp.local.shape[1])
        warp.local[where], warp.local_marks[where] = data, 0 if marks is None else marks
    else:
        raise IllegalInstruction("kernel parameters are read-only")


class _Format(NamedTuple):
    """How the bytes that one lane moves divide into rows."""

    kind: str
    word: np.dtype[Any]
    width: int

    @classmethod
    def of(cls, qualifiers: Qualifiers, operand: str) -> _Format:
        count = int((qualifiers.take("v2", "v4", "v8") or "v1")[1:])
        kind = qualifiers.type()
        if len(elements(operand)) != count or kind == "b128":
            raise Unsupported(f"'{operand}' is not {count} registers of at most 64 bits")
        size = type_bits(kind) // 8
        return cls(kind, np.dtype(f"{'i' if kind[0] == 's' else 'u'}{min(size, 4)}"), size * count)

    def bytes_of(self, warp: Warp, rows: Array, lanes: Lanes) -> tuple[Array, Array | None]:
        data = np.ascontiguousarray(warp.rows.take(rows, 0)[:, lanes.index].T, self.word).view(np.uint8)
        marks = warp.marks_of(rows, lanes)
        return data, None if marks is None else marks.T.repeat(self.word.itemsize, 1)

    def words_of(self, data: Array, marks: Array | None) -> tuple[Array, Array | None]:
        if marks is not None:
            marks = marks.reshape(len(marks), -1, self.word.itemsize).max(2).T
        return data.view(self.word).T, marks


@instruction("ld", "ldu")
def load(binder: Binder) -> Run:
    qualifiers = binder.qualifiers
    space, order = _space(qualifiers), _order(qualifiers)
    target, source, *_ = binder.operands(2 + skip_cache_hints(qualifiers))
    layout, address = _Format.of(qualifiers, target), binder.address(source)
    # A narrow value is extended to fill a wider register.
    extends = type_bits(layout.kind) < 64 and binder.register_bits(elements(target)[0]) == 64
    rows = binder.results(target, "b64" if extends else layout.kind)
    binder.signals = order is not None

    def run(warp: Warp, lanes: Lanes) -> None:
        for part in _targets(warp, lanes, space, address):
            words, marks = layout.words_of(*_read(warp, part, layout.width, order))
            if extends:
                warp.write(rows[1::2], part.lanes, words.astype(np.int64) >> 32, marks)
            warp.write(rows[:: 1 + extends], part.lanes, words, marks)

    return run


@instruction("st")
def store(binder: Binder) -> Run:
    qualifiers = binder.qualifiers
    space, order = _space(qualifiers), _order(qualifiers)
    target, source, *_ = binder.operands(2 + skip_cache_hints(qualifiers))
    layout, address = _Format.of(qualifiers, source), binder.address(target)
    rows = binder.sources(source, layout.kind)
    binder.signals = order is not None

    def run(warp: Warp, lanes: Lanes) -> None:
        for part in _targets(warp, lanes, space, address):
            _write(warp, part, *layout.bytes_of(warp, rows, part.lanes), order)

    return run


@instruction("atom", "red")
def atomic(binder: Binder) -> Run:
    qualifiers = binder.qualifiers
    space, name = _space(qualifiers), qualifiers.need(*_ATOMICS)
    order = _order(qualifiers, default="relaxed")
    qualifiers.flag("noftz")
    returns, arity = qualifiers.name == "atom", 2 if name == "cas" else 1
    operands = binder.operands(returns + 1 + arity + skip_cache_hints(qualifiers))
    address, texts = binder.address(operands[returns]), operands[returns + 1 :][:arity]
    layout = _Format.of(qualifiers, texts[0])
    sources = [binder.sources(text, layout.kind) for text in texts]
    results = binder.results(operands[0], layout.kind) if returns else None
    update, dtype = _ATOMICS[name], numpy_type(layout.kind.removesuffix("x2"))
    binder.signals = True

    def run(warp: Warp, lanes: Lanes) -> None:
        for lane in map(lanes_of, (1 << number for number in lanes.ids)):
            (part,) = _targets(warp, lane, space, address)
            old, old_marks = _read(warp, part, layout.width, order)
            arguments, marks = [old.view(dtype)], None if name == "exch" else old_marks
            for rows in sources:
                data, more = layout.bytes_of(warp, rows, lane)
                arguments.append(data.view(dtype))
                marks = undefined.either(marks, more)
            new = np.asarray(update(*arguments), dtype).view(np.uint8)
            idle = warp.cluster.idle_iterations
            _write(warp, part, new, marks, order)
            if np.array_equal(new, old):
                warp.cluster.idle_iterations = idle  # A loop of these is polling.
            if results is not None:
                warp.write(results, lane, *layout.words_of(old, old_marks))

    return run


@instruction("prefetch")
def prefetch(binder: Binder) -> Run:
    _space(binder.qualifiers)
    skip_cache_hints(binder.qualifiers)
    binder.qualifiers.take("L1", "L2", "tensormap")
    binder.address(*binder.operands(1))
    return no_effect


@instruction("createpolicy.fractional")
def create_policy(binder: Binder) -> Run:
    skip_cache_hints(binder.qualifiers)
    binder.qualifiers.need("b64")
    result = binder.results(binder.operands(1, 2)[0], "b64")
    return lambda warp, lanes: warp.write(result, lanes, 0)

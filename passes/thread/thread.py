"""The state of one role's lowering: what each value has become, and what has been computed already."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from mlir import ir
from mlir.dialects import vector

from attnc.dialects import pipe, tile
from attnc.dialects.creation import unwrap
from attnc.dialects.declare import Op
from attnc.dialects.layout import Digit, Layout, Shape, coordinates
from attnc.dialects.types import element_bits, element_of, integer, layout_of, shape_of
from attnc.dialects.values import Val, constant, lift

from ..registry import Settings
from .inline_ptx import both, pin
from .parameters import Parameters

T = TypeVar("T")
WORD_BITS = 32


@dataclass(frozen=True)
class Nibbles:
    """Two 4-bit values of a word. Only a conversion takes them, a whole word at a time."""

    word: ir.Value
    number: int  # of their byte
    apart: bool = False  # instead, each half of the word has one, and that is its number there


@dataclass(frozen=True)
class Half:
    """One lane of a two-element vector, not extracted until something needs it alone."""

    pair: ir.Value | Nibbles
    lane: int


@dataclass(frozen=True)
class Shifted:
    """base + offset. A thread's positions differ by constants, which comparisons can take as immediates."""

    base: ir.Value
    offset: int


@dataclass(frozen=True)
class Below:
    """offset < limit. Two of these hold together if the tighter does, which saves a comparison an element."""

    offset: int
    limit: ir.Value
    also: ir.Value | None = None  # any other condition that must hold

    def holds(self) -> ir.Value:
        below = (Val(self.limit) > self.offset).ssa
        return below if self.also is None else both(below, self.also)


@dataclass(frozen=True)
class Bit:
    """A condition that is one bit of a word. The others are those of the adjacent columns."""

    word: ir.Value
    number: int

    @staticmethod
    def mask(number: int) -> int:
        return 1 << number if number < WORD_BITS - 1 else -(1 << number)

    def holds(self) -> ir.Value:
        return (Val(self.word) & Bit.mask(self.number)).ne(0).ssa


Element = Any  # an ir.Value, a Half, a Shifted, a Below or a Bit


def register_type(type_: ir.Type) -> ir.Type:
    """LLVM has no 8-bit floats, so they travel as bytes."""
    element = element_of(type_)
    return integer(8) if element.width == 8 else element


@dataclass(eq=False)
class Fragment:
    """What one thread holds of a tile. A register's code is emitted when it is first asked for.

    So a chain of elementwise ops comes out one element at a time, and few temporaries are live at once.
    """

    type: ir.Type
    compute: Callable[[int], Element]

    @cached_property
    def layout(self) -> Layout:
        return layout_of(self.type)

    @cached_property
    def shape(self) -> Shape:
        return shape_of(self.type)

    @cached_property
    def places(self) -> list[Shape]:
        """Each register's distance from the thread's first element."""
        return self.layout.register_coordinates()

    @cached_property
    def register_at(self) -> dict[Shape, int]:
        return {place: register for register, place in enumerate(self.places)}

    @cached_property
    def run(self) -> int:
        """How many consecutive registers hold adjacent columns."""
        first = self.layout.registers[0] if self.layout.registers else Digit(1, 0, 1)
        return first.size if first.columns == 1 else 1

    @cached_property
    def packing_order(self) -> list[int]:
        """The registers, as an MMA takes them in words. Of an accumulator's bytes, a word has one row's."""
        registers = range(len(self.places))
        if element_bits(self.type) != 8 or self.run != 2:
            return list(registers)
        return [first + offset for first in registers[::8] for offset in (0, 1, 4, 5, 2, 3, 6, 7)]

    @cached_property
    def has_pairs(self) -> bool:
        """Whether its registers go two by two, as columns or as a tile's adjacent rows."""
        first = self.layout.registers[:1]
        return self.run % 2 == 0 or (self.shape[1] > 1 and first in ((Digit(2, 1, 0),), (Digit(2, 0, 4),)))


@dataclass
class Cta:
    """What all the roles of a function share."""

    parameters: Parameters
    channels: dict[str, pipe.Channel]
    target: Settings
    ctas: int  # in the cluster
    smem: Val
    tmem: Val | None
    warp: Val
    lane: Val
    cluster_arrays: dict[str, tile.Scratch]
    is_token_invariant: bool = False

    def has(self, instruction: str) -> bool:
        return instruction in self.target.get("instructions", ())


class Thread:
    def __init__(self, cta: Cta, role: pipe.Role) -> None:
        self.cta, self.role, self.warps = cta, role, role.warps
        self.warp = cta.warp - role.first_warp  # within the role
        self.values: dict[ir.Value, Any] = {}  # a scalar, a Fragment, or a slot's index
        self.deferred: list[ir.Value] = []  # tiles of data that may not have been computed yet
        self._data: set[ir.Value] = set()  # tiles that are not just functions of position
        self.is_loading_tmem = False
        self.maxima: dict[ir.Value, list[ir.Value]] = {}  # of pieces of the thread's one row of a tile
        self._memo: dict[Hashable, Any] = {}

    def __getitem__(self, value: ir.Value) -> Val:
        return Val(self.values[value])

    def tile(self, value: ir.Value) -> Fragment:
        """Return a value's fragment; a scalar's has one register."""
        known = self.values[value]
        if isinstance(known, Fragment):
            return known
        fragment = Fragment(value.type, lambda _: known)
        fragment.layout = Layout((), (Digit(32, 0, 0),), (Digit(self.warps, 0, 0),))
        return fragment

    def define(self, value: ir.Value, elements: Sequence[Element]) -> None:
        self.stream(value, list(elements).__getitem__)

    def stream(self, value: ir.Value, compute: Callable[[int], Element]) -> None:
        self.values[value] = Fragment(value.type, compute)
        if 1 not in shape_of(value.type):
            self._data.add(value)

    def reads_data(self, op: ir.Operation) -> bool:
        return any(value in self._data for value in op.operands)

    def defer(self, op: ir.Operation, compute: Callable[[int], Element]) -> None:
        """Define the op's tile. A row vector is small and may outlive a loop, so it is computed at once."""
        fragment = self.values[op.result] = Fragment(op.result.type, compute)
        if fragment.shape[1] == 1:
            self.elements(fragment)
        elif self.reads_data(op):
            self._data.add(op.result)
            self.deferred.append(op.result)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]  # type: ignore[no-any-return]

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is computed inside a region does not dominate the code after it."""
        size = len(self._memo)
        yield
        while len(self._memo) > size:
            self._memo.popitem()

    def element(self, fragment: Fragment, register: int) -> Element:
        return self.once((fragment, register), lambda: fragment.compute(register))

    def elements(self, fragment: Fragment) -> list[Element]:
        return [self.element(fragment, register) for register in range(len(fragment.places))]

    def scalar(self, element: Element) -> ir.Value:
        if isinstance(element, Half):
            return self.once(element, lambda: vector.extract(element.pair, [], [element.lane]))
        if isinstance(element, Shifted):
            return self.once(element, lambda: (Val(element.base) + element.offset).ssa)
        if isinstance(element, Below | Bit):
            return self.once(element, element.holds)
        return element

    def scalars_at(self, fragment: Fragment, registers: Sequence[int]) -> list[ir.Value]:
        return [self.scalar(self.element(fragment, register)) for register in registers]

    def scalars(self, fragment: Fragment) -> list[ir.Value]:
        return self.scalars_at(fragment, range(len(fragment.places)))

    def pair(self, first: Element, second: Element) -> ir.Value:
        if isinstance(first, Half) and first.lane == 0 and second == Half(first.pair, 1):
            return first.pair
        return self.once(("pair", first, second), lambda: join([self.scalar(first), self.scalar(second)]).ssa)

    def words(self, fragment: Fragment, registers: Sequence[int]) -> list[ir.Value]:
        """Pack registers into i32s. Two bytes alone make an i16."""
        elements, bits = (
            [self.element(fragment, register) for register in registers],
            element_of(fragment.type).width,
        )
        if bits == 32:
            return [Val(self.scalar(element)).bitcast(integer(32)).ssa for element in elements]

        def packed(some: Sequence[Element]) -> ir.Value:
            pairs = [
                reinterpret(self.pair(*some[i : i + 2]), integer(2 * bits)) for i in range(0, len(some), 2)
            ]
            return pairs[0] if len(pairs) == 1 else reinterpret(join(pairs).ssa, integer(32))

        groups = (elements[i : i + 32 // bits] for i in range(0, len(elements), 32 // bits))
        return [self._memo.get(("word", *some)) or packed(some) for some in groups]

    def compute_now(self, value: ir.Value) -> None:
        """Emit a tile's code here, and pack it. LLVM would put the rounding off until the tile is used."""
        fragment = self.tile(value)
        words = [pin([word])[0] for word in self.words(fragment, range(len(fragment.places)))]
        self.define(value, from_words(words, element_of(fragment.type)))

    def define_packed(self, value: ir.Value, words: Sequence[ir.Value]) -> None:
        """`words` hold the registers in `packing_order`. Packing them so again takes no instructions."""
        elements, count = from_words(words, register_type(value.type)), 32 // element_bits(value.type)
        for number, word in enumerate(words):
            self._memo["word", *elements[number * count :][:count]] = word
        by_register = dict(zip(Fragment(value.type, int).packing_order, elements, strict=True))
        self.stream(value, by_register.__getitem__)

    def origin(self, layout: Layout) -> tuple[Val, Val]:
        """Return the row and column of the thread's first element."""

        def compute() -> tuple[Val, Val]:
            by_lane, by_warp = coordinates(layout.lanes, self.cta.lane), coordinates(layout.warps, self.warp)
            return lift(by_lane[0] + by_warp[0]), lift(by_lane[1] + by_warp[1])

        return self.once(("origin", layout.lanes, layout.warps), compute)

    def is_first_copy(self, layout: Layout) -> Val:
        """True in one of the threads that hold the same elements."""
        first = constant(True)
        for digits, index in ((layout.lanes, self.cta.lane), (layout.warps, self.warp)):
            copies = tuple(Digit(digit.size, int(digit.holds_copies), 0) for digit in digits)
            first &= lift(coordinates(copies, index)[0]).eq(0)
        return first


def never_unrolled() -> dict[str, ir.Attribute]:
    """The attributes of such a loop."""
    return {"loop_annotation": ir.Attribute.parse("#llvm.loop_annotation<unroll = <disable = true>>")}


def join(values: Sequence[Any]) -> Val:
    parts = [unwrap(value) for value in values]
    return Val(vector.from_elements(ir.VectorType.get([len(parts)], parts[0].type), parts))


def reinterpret(value: ir.Value, type_: ir.Type) -> ir.Value:
    return value if value.type == type_ else ir.Operation.create("llvm.bitcast", [type_], [value]).result


def from_words(words: Sequence[ir.Value], element: ir.Type) -> list[Element]:
    """Invert Thread.words."""
    if element.width == 32:
        return [reinterpret(word, element) for word in words]
    if element.width == 4:
        return [Half(Nibbles(word, byte), lane) for word in words for byte in range(4) for lane in (0, 1)]
    if element.width == 8:
        words = [(Val(word) >> shift).to(integer(16)).ssa for word in words for shift in (0, 16)]
    pairs = [reinterpret(word, ir.VectorType.get([2], element)) for word in words]
    return [Half(pair, lane) for pair in pairs for lane in (0, 1)]


def words_of(loaded: ir.Value) -> list[ir.Value]:
    return list(vector.ToElementsOp(loaded).results)


Rule = Callable[[Thread, Any], None]
RULES: dict[str, Rule] = {}


def lowers(kind: type[Op], when: Callable[[Thread, Any], bool] | None = None) -> Callable[[Rule], Rule]:
    """Register the rule for an op, or an exception to its rule. Each is given the op's typed view."""

    def register(rule: Rule) -> Rule:
        usual = RULES[kind.op_name] if when else rule
        RULES[kind.op_name] = lambda thread, op: (
            rule(thread, kind(op)) if when is None or when(thread, kind(op)) else usual(thread, op)
        )
        return rule

    return register

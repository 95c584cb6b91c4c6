"""Lets the short path serve calls whose lengths are new.

Once some sizes have been seen to change, the call is bound again with those as unknowns (`symbolic.py`).
That gives one function, which checks new values and rewrites the launches' parameters that follow from them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Set
from typing import Any, NamedTuple

from .arrays import Layout, dense_strides
from .call import Call, Numbers
from .driver import Gpu
from .entry import Launches
from .formulas import SCRIPT, Names
from .frameworks import FRAMEWORKS
from .repeat import Changing, Resizer, new_arrays
from .symbolic import Held, Script, Size, define, text_of

Dimension = tuple[str, str, int]  # an argument; "shape", "strides" or "number"; and an axis

# Each array is imagined this far from the next, so that an address shows which array it is in.
_APART = 1 << 48


class Bound(NamedTuple):
    """What the executor makes of a call's layouts and numbers."""

    call: Call
    names: Names
    workspace_bytes: Any  # with its padding


def family_of(call: Call, arrays: Mapping[str, Any], numbers: Numbers) -> Hashable:
    """Calls of one family differ only in their dimensions."""
    kinds = ((name, type(arrays[name]), len(each.shape), *each[2:]) for name, each in call.given.items())
    return *kinds, *(name for name, _ in numbers)


def dimensions(call: Call, numbers: Numbers) -> dict[Dimension, Any]:
    found: dict[Dimension, Any] = {(name, "number", 0): value for name, value in numbers}
    for name, layout in call.given.items():
        for part in ("shape", "strides"):
            found |= {(name, part, axis): size for axis, size in enumerate(getattr(layout, part))}
    return found


def make_resizer(
    bind: Callable[[dict[str, Layout], Numbers], Bound],
    call: Call,
    arrays: Mapping[str, Any],
    numbers: Numbers,
    varying: Set[Dimension],
    gpu: Gpu,
    launches: Launches,
) -> Resizer:
    script, held, unpacking = Script(), Held(), []
    arguments = [name for name in arrays if any(each[0] == name and each[1] != "number" for each in varying)]

    def received(dimension: Dimension, value: Any) -> tuple[str, Any]:
        size = script.unknown(value)
        return size.text, size if dimension in varying else size.pinned()

    layouts = dict(call.given)
    for number, name in enumerate(arguments):
        for part in ("shape", "strides"):
            sizes = [received((name, part, axis), n) for axis, n in enumerate(getattr(layouts[name], part))]
            unpacking.append(f"[{', '.join(text for text, _ in sizes)}] = {part}{number}")
            layouts[name] = layouts[name]._replace(**{part: tuple(size for _, size in sizes)})  # type: ignore[arg-type]
    given = {name: received((name, "number", 0), value) for name, value in numbers}
    pairs = (f"(name{number}, {text})" for number, (text, _) in enumerate(given.values()))
    unpacking.append(f"[{', '.join(pairs)}] = numbers")
    unpacking += [f"if name{number} != {held(name)}: return False" for number, name in enumerate(given)]

    bound = bind(layouts, (*((name, size) for name, (_, size) in given.items()), (SCRIPT, script)))  # type: ignore[arg-type]
    changing = Changing(new_arrays(bound.call, arrays, bound.workspace_bytes), launches)
    writes = [*_new_shapes(changing, held), *_parameters(bound.names, gpu, launches, changing, held)]
    last: list[Any] = [None]
    body = [*unpacking, *script.lines(writes), f"{held(last)}[0] = None", *writes]
    # A number that does not fit its parameter is a ValueError too. The long path then names it.
    lines = ["try:", *(f"    {line}" for line in body), "except ValueError: return False", "return True"]
    parameters = "".join(f"shape{number}, strides{number}, " for number in range(len(arguments)))
    measures = {name: FRAMEWORKS[type(arrays[name])].measure for name in arguments}
    return Resizer(measures, define(f"{parameters}numbers", lines, held), last, changing)


def _new_shapes(changing: Changing, held: Held) -> Iterator[str]:
    for index, (shape, _) in enumerate(changing.new.values()):
        texts = ("".join(f"{text_of(size)}, " for size in sizes) for sizes in (shape, dense_strides(shape)))
        yield f"{held(changing.shapes)}[{index}] = ({'), ('.join(texts)})"


def _parameters(names: Names, gpu: Gpu, launches: Launches, changing: Changing, held: Held) -> Iterator[str]:
    starts = {array: (number + 1) * _APART for number, array in enumerate(launches.addresses)}
    all_values = launches.packer.values({**names, **starts})
    for number, (packed, values) in enumerate(zip(launches.packed, all_values, strict=True)):
        yield from _stores(launches.grids[number], values.grid, held)
        for index, value in enumerate(values.parameters):
            where, moves = (number, index), isinstance(value, Size)
            if moves and where in launches.places:
                offset = value - starts[launches.places[where].array]
                offset.script.require(f"0 <= {offset.text} < {_APART}")
                yield f"{held(changing.offsets)}[{list(launches.places).index(where)}] = {offset.text}"
            elif moves and packed.reads_an_address(index):
                value.pinned()
            elif moves:
                yield f"{held(packed.scalar(index))}[0] = {value.text}"
            if index not in values.maps:
                continue
            position = list(launches.map_homes).index(where)
            if resized := any(isinstance(size, Size) for sizes in values.maps[index] for size in sizes):
                encoder = gpu.map_encoder(launches.map_homes[where], packed.launch.parameters[index])  # type: ignore[arg-type]
                changing.encoders[position] = encoder.encode
                dims, strides = values.maps[index]
                yield from _stores(encoder.dims, tuple(dim or 1 for dim in dims), held)
                yield from _stores(encoder.strides, strides, held)
            if moves or resized:
                yield f"{held(changing.mapped)}[{position}] = 0"


def _stores(words: Any, values: tuple[Any, ...], held: Held) -> Iterator[str]:
    for index, value in enumerate(values):
        if isinstance(value, Size):
            yield f"{held(words)}[{index}] = {value.text}"
        else:
            words[index] = value

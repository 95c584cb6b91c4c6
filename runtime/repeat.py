"""The short path for a call that differs from an earlier one only in its addresses, or its lengths too.

It refuses nothing and converts nothing: whatever is unusual about a call sends it down the executor's path.
Loops and dictionaries would take a third of its time, so it is written out as one straight-line function.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from .arrays import dense_strides
from .call import Call, Numbers
from .driver import Gpu
from .entry import Launches
from .frameworks import FRAMEWORKS, stream_handle
from .symbolic import Held, define, value_of

WORKSPACE_ALIGNMENT = 256
# Takes a call's arrays, numbers and stream, and perhaps a `Keep`. Returns the results, or None if it has
# launched nothing.
Repeat = Callable[..., Any]
# Is given a function that launches the same call again, and the arguments' addresses. That function takes an
# array like the first, then addresses, and checks nothing: its caller must know that the layouts are the
# same.
Keep = Callable[[Callable[..., Any], list[int]], None]

_CHECK = "ATTNC_CHECK"


def checks_contents() -> bool:
    return os.environ.get(_CHECK, "0") not in ("0", "")


def _may_check(held: Callable[[Any], str]) -> str:
    """os.environ raises and catches an exception for a name that is unset. Its dictionary does not."""
    variables = getattr(os.environ, "_data", None)
    return "True" if variables is None else f"{os.fsencode(_CHECK)!r} in {held(variables)}"


def can_repeat(call: Call, arrays: dict[str, Any]) -> bool:
    is_in_place = all(result.in_place or result.argument is None for result in call.results.values())
    is_plain = is_in_place and not (call.copies or call.borrowed or call.constants)
    return is_plain and not FRAMEWORKS[type(arrays[call.first])].synchronous


def new_arrays(call: Call, arrays: Mapping[str, Any], workspace_bytes: Any) -> dict[str, tuple[Any, str]]:
    """Return the shape and type of each array that a call allocates."""
    new = {name: (each.shape, each.dtype) for name, each in call.results.items() if each.argument is None}
    if workspace_bytes and "workspace" not in arrays:
        new["workspace"] = ((workspace_bytes,), "u8")
    return new


class Changing:
    """What the short path reads at each call, and a `Resizer` may rewrite between calls."""

    def __init__(self, new: dict[str, tuple[Any, str]], launches: Launches) -> None:
        self.new = new
        shapes = (tuple(map(value_of, shape)) for shape, _ in new.values())
        self.shapes = [(shape, dense_strides(shape)) for shape in shapes]
        self.offsets = [place.offset for place in launches.places.values()]
        # The array that each tensor map points into, or 0 if its encoder must make it again.
        self.mapped = [launches.addresses[launches.places[where].array] for where in launches.map_homes]
        self.encoders = list(launches.movers.values())


class Resizer(NamedTuple):
    measures: Mapping[str, Callable[[Any], Any]]  # for the arguments whose sizes vary
    resize: Callable[..., bool]  # takes the shape and strides of each, then the numbers
    last: list[Any]  # what it took, if the launches are still for that
    changing: Changing


def make_repeat(
    call: Call,
    arrays: dict[str, Any],
    numbers: Numbers,
    gpu: Gpu,
    launches: Launches,
    workspace_bytes: int,
    resizer: Resizer | None = None,
) -> Repeat:
    """It takes `launches` for its own, and keeps none of `arrays`. No size is in its text."""
    held, first = Held(), arrays[call.first]
    changing = resizer.changing if resizer else Changing(new_arrays(call, arrays, workspace_bytes), launches)
    # A variable holds each array, and the same with `_at` its address. No name from a bundle is in the text.
    given = {argument: f"given{number}" for number, argument in enumerate(arrays)}
    variables = {name: given[argument] for name, argument in call.arguments.items()}
    variables["workspace"] = given.get("workspace", "")
    variables |= {name: f"new{number}" for number, name in enumerate(changing.new)}
    framework, workspace, lock = FRAMEWORKS[type(first)], variables["workspace"], threading.Lock()
    written = [given[result.argument] for result in call.results.values() if result.argument]
    shapes = held(changing.shapes)
    launching = [
        *(
            f"new{n}, new{n}_at = {held(framework.allocator(first, dtype))}(given0, {shapes}[{n}])"
            for n, (_, dtype) in enumerate(changing.new.values())
        ),
        *([f"{workspace}_at += -{workspace}_at % {WORKSPACE_ALIGNMENT}"] if workspace_bytes else []),
        *_launching(gpu, launches, changing, variables, held),
    ]

    def with_lock(locked: list[str]) -> list[str]:
        return [
            f"if {_may_check(held)} and {held(checks_contents)}(): return None",
            "switched = False",
            f"if not {held(lock.acquire)}(False): return None",
            "try:",
            *(f"    {line}" for line in locked),
            "finally:",
            f"    {held(lock.release)}()",
            f"    if switched: {held(gpu.leave)}()",
            f"return {', '.join(variables[name] for name in call.results)}",
        ]

    current, sizes = (
        f"current = {held(framework.current_stream)}({gpu.number})",
        f"{held(resizer.last if resizer else [None])}[0]",
    )
    addresses = ", ".join(f"{variable}_at" for variable in given.values())
    again = [current, *with_lock([f"if sizes is not {sizes}: return None", *launching])]
    unchecked = held(define(f"sizes, given0, {addresses}", again, held))
    keeping = f"if keep: keep({held(partial)}({unchecked}, {sizes}), [{addresses}])"
    lines = [
        f"if len(arrays) != {len(arrays)}: return None",
        *([] if resizer else [f"if numbers != {held(numbers)}: return None"]),
        *_matching(arrays, given, written, resizer.measures if resizer else {}, held),
        current,
        f"if stream is not None and {held(stream_handle)}(stream) != current: return None",
        *with_lock([*(_resizing(resizer, given, held) if resizer else []), *launching, keeping]),
    ]
    return define("arrays, numbers, stream, keep=None", lines, held)


def _matching(
    arrays: dict[str, Any], given: dict[str, str], written: list[str], measures: Mapping[str, Any], held: Held
) -> Iterator[str]:
    yield "try:"
    for argument, variable in given.items():
        array = arrays[argument]
        yield f"    {variable} = arrays[{held(argument)}]"
        if measure := measures.get(argument):
            found = f"{variable}_at, {variable}_shape, {variable}_strides, rest"
            yield f"    {found} = {held(measure)}({variable})"
            is_alike = f"type({variable}) is {held(type(array))} and rest == {held(measure(array)[3])}"
            yield f"    if not ({variable}_at and {is_alike}): return None"
        else:
            expression, constants = FRAMEWORKS[type(array)].guard(array)
            address = expression.format(variable, *map(held, constants))
            yield f"    if not ({variable}_at := {address}): return None"
    yield "except Exception: return None"
    for variable in written:
        others = "".join(f"{other}_at, " for other in given.values() if other != variable)
        yield f"if {variable}_at in ({others}): return None"


def _resizing(resizer: Resizer, given: dict[str, str], held: Held) -> Iterator[str]:
    sizes = "".join(f"{given[name]}_shape, {given[name]}_strides, " for name in resizer.measures)
    yield f"if (sizes := ({sizes}numbers,)) != {held(resizer.last)}[0]:"
    yield f"    if not {held(resizer.resize)}(*sizes): return None"
    yield f"    {held(resizer.last)}[0] = sizes"


def _launching(
    gpu: Gpu, launches: Launches, changing: Changing, variables: dict[str, str], held: Held
) -> Iterator[str]:
    offsets, mapped = held(changing.offsets), held(changing.mapped)
    ask, answer, ours = map(held, gpu.context_query())
    yield f"{ask}()"
    yield f"if {answer}[0] != {ours}: switched = {held(gpu.enter)}()"
    for number, (where, place) in enumerate(launches.places.items()):
        start = f"{variables[place.array]}_at"
        if where in launches.words:
            yield f"{held(launches.words[where])}[0] = {start} + {offsets}[{number}]"
            continue
        index = list(launches.map_homes).index(where)
        update = f"{held(launches.movers[where])} if {mapped}[{index}] else {held(changing.encoders[index])}"
        yield f"if {start} != {mapped}[{index}]:"
        yield f"    ({update})({start} + {offsets}[{number}])"
        yield f"    {mapped}[{index}] = {start}"
    for launch in launches.launchers:
        yield f"{held(launch)}(current)"

"""The short path for a call that differs from an earlier one only in its addresses.

It refuses nothing and converts nothing: whatever is unusual about a call sends it down the executor's path.
Loops and dictionaries would take a third of its time, so it is written out as one straight-line function.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from .call import Call
from .driver import Gpu
from .entry import Launches
from .frameworks import FRAMEWORKS, stream_handle

WORKSPACE_ALIGNMENT = 256
# Takes a call's arrays and its stream. Returns the results, or None if it has launched nothing.
Repeat = Callable[[dict[str, Any], Any], Any]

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


def make_repeat(
    call: Call, arrays: dict[str, Any], gpu: Gpu, launches: Launches, workspace_bytes: int
) -> Repeat:
    """It takes `launches` for its own, and keeps none of `arrays`. The caller must compare their number."""
    values: list[Any] = []

    def held(value: Any) -> str:
        values.append(value)
        return f"_{len(values) - 1}"

    first = arrays[call.first]
    new = {name: result[1:3] for name, result in call.results.items() if result.argument is None}
    if workspace_bytes and "workspace" not in arrays:
        new["workspace"] = ((workspace_bytes,), "u8")
    # A variable holds each array, and the same with `_at` its address. No name from a bundle is in the text.
    given = {argument: f"given{number}" for number, argument in enumerate(arrays)}
    variables = {name: given[argument] for name, argument in call.arguments.items()}
    variables |= {"workspace": given.get("workspace", "")} | {name: f"new{n}" for n, name in enumerate(new)}
    framework, workspace = FRAMEWORKS[type(first)], variables["workspace"]
    written = [given[result.argument] for result in call.results.values() if result.argument]
    lines = [
        *_matching(arrays, given, written, held),
        f"current = {held(framework.current_stream)}({gpu.number})",
        f"if stream is not None and {held(stream_handle)}(stream) != current: return None",
        f"if {_may_check(held)} and {held(checks_contents)}(): return None",
        *(
            f"{variables[name]}, {variables[name]}_at = {held(framework.allocator(first, *kind))}(given0)"
            for name, kind in new.items()
        ),
        *([f"{workspace}_at += -{workspace}_at % {WORKSPACE_ALIGNMENT}"] if workspace_bytes else []),
        *_launching(gpu, launches, variables, held),
        f"return {', '.join(variables[name] for name in call.results)}",
    ]
    return _factory("\n        ".join(lines), len(values))(*values)


def _matching(
    arrays: dict[str, Any], given: dict[str, str], written: list[str], held: Callable[[Any], str]
) -> Iterator[str]:
    yield "try:"
    for argument, variable in given.items():
        expression, constants = FRAMEWORKS[type(arrays[argument])].guard(arrays[argument])
        yield f"    {variable} = arrays[{held(argument)}]"
        address = expression.format(variable, *map(held, constants))
        yield f"    if not ({variable}_at := {address}): return None"
    yield "except Exception: return None"
    for variable in written:
        others = "".join(f"{other}_at, " for other in given.values() if other != variable)
        yield f"if {variable}_at in ({others}): return None"


def _launching(
    gpu: Gpu, launches: Launches, variables: dict[str, str], held: Callable[[Any], str]
) -> Iterator[str]:
    lock, mapped = threading.Lock(), held([launches.addresses[array] for _, array, _ in launches.maps])
    ask, answer, ours = map(held, gpu.context_query())
    yield "switched = False"
    yield f"if not {held(lock.acquire)}(False): return None"
    yield "try:"
    yield f"    {ask}()"
    yield f"    if {answer}[0] != {ours}: switched = {held(gpu.enter)}()"
    for word, array, offset in launches.pointers:
        yield f"    {held(word)}[0] = {variables[array]}_at + {held(offset)}"
    for index, (move, array, offset) in enumerate(launches.maps):
        yield f"    if {variables[array]}_at != {mapped}[{index}]:"
        yield f"        {held(move)}({variables[array]}_at + {held(offset)})"
        yield f"        {mapped}[{index}] = {variables[array]}_at"
    for launch in launches.launchers:
        yield f"    {held(launch)}(current)"
    yield "finally:"
    yield f"    {held(lock.release)}()"
    yield f"    if switched: {held(gpu.leave)}()"


@lru_cache(maxsize=256)
def _factory(body: str, values: int) -> Callable[..., Repeat]:
    """No shape is in the text, so calls of other shapes compile nothing."""
    parameters = ", ".join(f"_{index}" for index in range(values))
    source = f"def make({parameters}):\n    def repeat(arrays, stream):\n        {body}\n    return repeat"
    scope: dict[str, Any] = {}
    exec(compile(source, "<attnc repeat>", "exec"), scope)
    make: Callable[..., Repeat] = scope["make"]
    return make

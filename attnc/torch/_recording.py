"""Records masks, scores and programs: on stand-ins under Dynamo, and else from the tracer's graph."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from attnc.compiler.graph import KEYS, QUERIES, Node, in_order
from attnc.compiler.lang import matrices
from attnc.compiler.lang.operands import operand
from attnc.compiler.lang.sources import Source, recording, tables_given
from attnc.compiler.lang.tables import Table, broadcasting
from attnc.compiler.lang.tracing import Position, trace
from attnc.compiler.lang.value import make

from .. import masks
from .._captures import captures, is_unchanged, watching_tensors
from .._spec import check_function
from ._packing import Packed
from ._steps import OF_PROGRAMS, POSITIONS, function_of, packed, table_name
from ._symbols import SEQUENCE, Recorder, Symbol, resolved, stand_in

Tables = Mapping[str, Any] | None

# Inside a checkpoint, Dynamo refuses to enter a mode, as a side effect, even if it is left again.
_in_any_scope = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
_PLAIN_TENSORS, _REMEMBERED = (torch.Tensor, torch.nn.Parameter), 256
# By what a function captured. Each has numbers for its tensors, so that it keeps none alive.
_recordings: dict[Hashable, tuple[str, list[int], list[int], list[float]]] = {}
_SPELLED = {"not": "invert", "shl": "lshift", "shr": "rshift"}  # the graph's ops that have other names


def record(role: str, function: Any, tables: Tables = None) -> Packed:
    """Record `function`, which is a "mask" or a "score", with its named tables bound."""
    check_function(role, function)
    if not torch.compiler.is_dynamo_compiling():
        return _record_with_tracer(role, function, tables)
    arguments = [stand_in(Symbol(name), "i32") for name in POSITIONS]
    if role == "score":
        arguments.insert(0, stand_in(Symbol("score"), "f32"))
    # Dynamo cannot resume inside a loop. So a graph break in the function makes all of this run again without
    # Dynamo, and no stand-in reaches eager code.
    for _ in range(1):
        result = _in_any_scope(_on_stand_ins, Recorder(None), function, *arguments)
    return packed(result, tables)


def record_program(
    program: Any, score: Any, mask: Any, depths: tuple[Any, Any], has_sinks: bool, tables: Tables
) -> dict[str, Packed]:
    """Return the recordings of the program and, unless it is a part of that one, of the score function."""
    for role, function in (("program", program), ("score", score), ("mask", mask)):
        check_function(role, function)
    depths = operator.index(depths[0]), operator.index(depths[1])
    if not torch.compiler.is_dynamo_compiling():
        return {"program": _record_program_with_tracer(program, score, mask, depths, has_sinks, tables)}
    operands = [stand_in(Symbol(name), "f32") for name in ("q", "k", "v")]
    for _ in range(1):  # as above
        result = _in_any_scope(
            _on_stand_ins, Recorder(_Shapes(depths, tables)), program, *operands, _At(has_sinks)
        )
        recordings = {"program": packed(result, tables)}
        if score is not None:
            recordings["score"] = record("score", score, tables)
    return recordings


def _on_stand_ins(recorder: Recorder, function: Any, *arguments: Any) -> Any:
    with recorder:
        result = function(*arguments)
    return resolved(result)


class _At:
    """Stands in for a program's `at`."""

    def __init__(self, has_sinks: bool) -> None:
        dtypes = {"scale": "f32", "sink": "f32", "visible": "bool"}
        for name in (*OF_PROGRAMS, *SEQUENCE):
            is_absent = name == "sink" and not has_sinks
            setattr(self, name, None if is_absent else stand_in(Symbol(name), dtypes.get(name, "i32")))

    def score(self, scores: Any) -> torch.Tensor:
        return stand_in(Symbol("scored", (resolved(scores),)), "f32")


class _Shapes:
    """Finds the shape of a program's value, whose columns must be a Python number, by tracing its steps."""

    def __init__(self, depths: tuple[int, int], tables: Tables) -> None:
        self._depths, self._tables, self._asked = depths, tables, 0

    def of(self, symbol: Symbol) -> tuple[Any, ...]:
        self._asked += 1
        text, tensors, integers, floats = packed(symbol, self._tables, self._asked)
        declared = tuple([(str(tensor.dtype), tensor.ndim) for tensor in tensors])
        steps = (text, declared, tuple([operator.index(number) for number in integers]), len(floats))
        shape = _traced_shape(steps, self._depths, (), False)
        if shape is None:  # asking for these lengths makes Dynamo compile again when one changes
            lengths = tuple([operator.index(tensor.shape[-1]) if tensor.ndim else 1 for tensor in tensors])
            shape = _traced_shape(steps, self._depths, lengths, True)
        return tuple([stand_in(Symbol(size), "i32") if isinstance(size, str) else size for size in shape])


@torch.compiler.assume_constant_result
def _traced_shape(steps: Any, depths: tuple[int, int], row_lengths: tuple[int, ...], insists: bool) -> Any:
    text, declared, integers, float_count = steps
    declared = tuple((table_name("program", number), *each) for number, each in enumerate(declared))
    program = function_of("program", text, declared, tuple(integers), ("1.0",) * float_count)
    given = {name: SimpleNamespace(shape=(length,)) for (name, *_), length in zip(declared, row_lengths)}
    with tables_given(given), recording() as recorded:
        recorded.has_matrices = True
        operands = map(operand, "qkv", (QUERIES, KEYS, KEYS), (depths[0], *depths), ["bf16"] * 3)
        try:
            shape = matrices.shape(program(*operands, Position(masks.causal(), None, True)))
        except Exception:
            if insists:
                raise
            return None
    return tuple(size if isinstance(size, int) else size.node.op for size in shape)


@torch.compiler.disable
def _record_with_tracer(role: str, function: Any, tables: Tables) -> Packed:
    """Where Dynamo is not running, the real tracer can be, and its errors name the author's line."""
    before = captures(function) if isinstance(tables, Mapping | None) else None
    if before is None or not all(type(each) in _PLAIN_TENSORS for each in (tables or {}).values()):
        return _new_recording(role, function, tables)
    arrays = [*before.arrays, *(tables or {}).values()]
    numbers = {id(array): number for number, array in enumerate(arrays)}
    named = [(name, each.dtype, each.shape) for name, each in (tables or {}).items()]
    key = role, before.key, *named, *(numbers[id(array)] for array in arrays)
    if known := _recordings.get(key):
        text, read, integers, floats = known
        return text, [arrays[number] for number in read], integers, floats
    with watching_tensors() as computed:
        text, tensors, integers, floats = _new_recording(role, function, tables)
    if not computed and is_unchanged(before, captures(function)) and numbers.keys() >= set(map(id, tensors)):
        if len(_recordings) >= _REMEMBERED:
            _recordings.clear()
        _recordings[key] = text, [numbers[id(tensor)] for tensor in tensors], integers, floats
    return text, tensors, integers, floats


def _new_recording(role: str, function: Any, tables: Tables) -> Packed:
    with tables_given(tables), recording() as recorded:
        if role == "mask":
            result = Position(function, None, False).visible
        else:
            result = Position(None, function, False).score(make("score", (), "f32", (QUERIES, KEYS)))
    return packed(_symbols_of((result.node,), recorded.sources, {})[0], tables)


@torch.compiler.disable
def _record_program_with_tracer(
    program: Any, score: Any, mask: Any, depths: tuple[int, int], has_sinks: bool, tables: Tables
) -> Packed:
    with tables_given(tables):
        traced = trace(
            program, head_dim=depths[0], v_head_dim=depths[1], mask=mask, score=score, sinks=has_sinks
        )
    known = {} if mask is None else {traced.mask: Symbol("visible")}
    return packed(_symbols_of(traced.outputs, traced.sources, known, traced.softmaxes), tables)


def _symbols_of(
    roots: tuple[Node, ...],
    sources: dict[str, Source],
    known: dict[Node, Symbol],
    softmaxes: tuple[Node, ...] = (),
) -> tuple[Symbol, ...]:
    symbols = dict(known)
    for node in in_order(*roots, stop=known.__contains__):
        if node not in known:
            args = tuple(symbols[arg] for arg in node.args)
            symbols[node] = (
                Symbol("own_softmax", args) if node in softmaxes else _from_node(node, args, sources)
            )
    return tuple(symbols[root] for root in roots)


def _from_node(node: Node, args: tuple[Symbol, ...], sources: dict[str, Source]) -> Symbol:
    match node.op:
        case "constant":
            return Symbol("to", (node.attrs["value"], node.dtype))
        case "cast":
            return Symbol("to", (*args, node.dtype))
        case "lookup" | "row":
            name = node.attrs["array"]
            return Symbol("sink") if name == "sinks" else _read(sources[name], node.op, args)
        case "operand":
            return Symbol(node.attrs["array"])
        case "slice":
            columns = Symbol("slice", (start := node.attrs["start"], start + node.columns))
            return Symbol("__getitem__", (args[0], (Symbol("ellipsis"), columns)))
        case "concat":  # of one part, it only places that for a product, which the replay does again
            return Symbol("concat", (args,)) if len(args) > 1 else args[0]
        case "contract":
            return Symbol("matmul", (args[0], Symbol("T", args[1:])))
        case "reduce":
            return Symbol("reduce", (node.attrs["kind"], *args, node.attrs["over"]))
        case "softmax":
            return Symbol("weights", (*args, None)[:2])
    return Symbol(_SPELLED.get(node.op, node.op), args)


def _read(source: Source, op: str, index: tuple[Symbol, ...]) -> Symbol:
    named = source.array is None
    table = Table(name=source.name, dtype=source.dtype, ndim=source.ndim) if named else Table(source.array)
    if source.size_of_axis is not None:
        return Symbol("size", (table, source.size_of_axis))
    step = "row" if op == "row" else "__getitem__"
    return Symbol(step, (broadcasting(table) if source.broadcasts else table, index))

"""Runs a program, with a spec's mask and score functions, and checks the graph that results."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from attnc.errors import ArgumentError, TraceError, shown

from ..graph import KEYS, QUERIES, Node, fingerprint, in_order
from . import functions
from .lines import defining_line, moved, raising_line, trace_error
from .opacity import marked
from .operands import quantized_operand, scale_of
from .protocols import Traced
from .rows import Indexable, as_columns
from .sources import Source, recording, running
from .streaming import as_output, check_reads_keys
from .value import (
    MOST_OPERATIONS,
    Value,
    as_value,
    cast,
    constant,
    constant_of,
    is_array,
    lookup,
    make,
    too_long,
    where,
)

Function = Callable[..., Any]
_Factory = TypeVar("_Factory", bound=Function)
_CLASS_WORDS = {
    "Value": "traced value",
    "Table": "table",
    "PartlyIndexed": "partly indexed table",
    "ShortRow": "row",
    "Position": "program's `at`",
}


def program(function: Function) -> Function:
    """Mark `function(q, k, v, at)` as whole-sequence attention for one head of one sequence."""
    if not callable(function):
        raise ArgumentError(f"program got {shown(function)}; put @program on a function of (q, k, v, at)")
    return function


def _in_the_manuals_words(message: str) -> str:
    """Python's own errors name the tracer's classes, and the functions that enclose a built-in's."""
    for name, words in _CLASS_WORDS.items():
        message = re.sub(rf"'{name}'( object)?", f"a {words}", message)
    return re.sub(r"\w+\.<locals>\.", "", message)


def _run(role: str, signature: str, function: Function, *args: Any, matrices: bool = False) -> list[Value]:
    """Only a program has `matrices`, and may return several."""
    recorded = running()
    outer, recorded.has_matrices = recorded.has_matrices, matrices
    try:
        result = function(*args)
    except TraceError:
        raise
    except Exception as error:
        raise trace_error(
            f"the {role} raised {type(error).__name__}: {_in_the_manuals_words(str(error))}",
            f"it is called once as {signature}, on traced values; docs/language.md lists what they allow",
            raising_line(error) or defining_line(function),
        ) from error
    finally:
        recorded.has_matrices = outer
    results = result if matrices and isinstance(result, (tuple, list)) and result else [result]
    for each in results:
        if not (isinstance(each, (Traced, Indexable, int, float)) or is_array(each)):
            raise trace_error(
                f"the {role} returns a {_CLASS_WORDS.get(type(each).__name__, type(each).__name__)}",
                "return a matrix, or a tuple of them"
                if matrices
                else "return one number, computed from its arguments and fully indexed tables",
                defining_line(function),
            )
    try:
        values = [as_value(as_columns(each) if matrices else each) for each in results]
    except TraceError as error:  # the function has returned, so the line that the error found is its caller's
        raise moved(error, defining_line(function)) from None
    _check_length([value.node for value in values], function)
    return values


def _check_length(results: list[Node], function: Function) -> None:
    if running().operations > MOST_OPERATIONS:
        operations = sum(node.op != "constant" for node in in_order(*results))
        if operations > MOST_OPERATIONS:
            raise too_long(f"{operations:,} operations", defining_line(function))


class Position:
    """A program's `at`: where each score is, and what the spec asks for there."""

    def __init__(self, mask: Function | None, score: Function | None, sinks: bool) -> None:
        self._mask, self._score = mask, score
        self._scored: list[Node] = []
        self._visible: Value | None = None
        self.batch, self.kv_head = make("batch", (), "i32"), make("kv_head", (), "i32")
        self.head, self.query = make("head", (), "i32", (QUERIES, 1)), make("query", (), "i32", (QUERIES, 1))
        self.key = make("key", (), "i32", (1, KEYS))
        self.q_len, self.kv_len = functions.q_len(), functions.kv_len()
        self.q_offset, self.kv_offset = functions.q_offset(), functions.kv_offset()
        self.scale = make("scale", (), "f32")
        self.sink = lookup("sinks", "f32", (self.head,)) if sinks else None

    @property
    def visible(self) -> Value:
        """The spec's mask; True if it has none."""
        if self._visible is None:
            self._visible = self._trace_mask()
        return self._visible

    def _trace_mask(self) -> Value:
        if self._mask is None:
            return constant(True)
        signature = "mask(b, h, q_idx, kv_idx)"
        (kept,) = _run("mask", signature, self._mask, self.batch, self.head, self.query, self.key)
        if kept.node.dtype != "bool":
            raise trace_error(
                f"the mask returns {kept.node.dtype}, not a boolean",
                "return a comparison, True to keep; an additive bias belongs in score=",
                defining_line(self._mask),
            )
        return Value(marked(kept.node))

    def score(self, scores: Any) -> Value:
        """Apply the spec's score function, if it has one."""
        scores = as_value(scores)
        if self._score is None:
            return scores  # type: ignore[no-any-return]
        signature = "score(s, b, h, q_idx, kv_idx)"
        position = (self.batch, self.head, self.query, self.key)
        (changed,) = _run("score function", signature, self._score, scores, *position)
        if changed.node.dtype == "bool":
            raise trace_error(
                "the score function returns a boolean",
                "return the new score; a function that says what to keep belongs in mask=",
                defining_line(self._score),
            )
        # A function that ignores its score still gives one for each query and key.
        changed = where(True, cast(changed, "f32"), scores)
        self._scored.append(changed.node)
        return changed


@dataclass(frozen=True)
class Trace:
    outputs: tuple[Node, ...]
    mask: Node  # the spec's
    sources: dict[str, Source]  # the user's arrays, by the names that the lookups give them
    softmaxes: tuple[Node, ...] = ()  # the distinct ones that the program wrote

    @property
    def operands(self) -> set[str]:
        return {node.attrs["array"] for node in in_order(*self.outputs) if node.op == "operand"}


def trace(
    function: Function,
    *,
    head_dim: int,
    v_head_dim: int | None = None,
    dtype: str = "bf16",
    kv_dtype: str | None = None,
    mask: Function | None = None,
    score: Function | None = None,
    sinks: bool = False,
    block: int | None = None,
    interleaves: bool = False,
    fp8_mma: bool = False,
    scales_output: bool = False,
) -> Trace:
    """`block` and `interleaves` are the cache's format's."""

    def operands() -> tuple[Value, ...]:
        running().fp8_mma = fp8_mma
        k = quantized_operand("k", KEYS, head_dim, kv_dtype or dtype, block)
        v = quantized_operand("v", KEYS, v_head_dim or head_dim, kv_dtype or dtype, block, interleaves)
        return quantized_operand("q", QUERIES, head_dim, dtype), k, v

    traced = trace_operands(function, operands, dtype, mask, score, sinks)
    if not scales_output:
        return traced
    inverse = 1.0 / scale_of("out", QUERIES)
    return replace(
        traced, outputs=tuple((Value(x) * inverse).node if x.columns > 1 else x for x in traced.outputs)
    )


def trace_operands(
    function: Function,
    operands: Callable[[], tuple[Value | None, ...]],
    q_dtype: str,
    mask: Function | None,
    score: Function | None,
    sinks: bool,
) -> Trace:
    line = defining_line(function)
    # FP16 holds every e4m3 value, and gives the weights more bits than BF16 would.
    with recording(rounded="f16" if q_dtype == "e4m3" else q_dtype) as recorded:
        at = Position(mask, score, sinks)
        results = _run("program", "program(q, k, v, at)", function, *operands(), at, matrices=True)
        outputs = tuple(as_output(result, line).node for result in results)
        nodes = list(in_order(*outputs))
        check_reads_keys(nodes, line)
        _check_spec_is_obeyed(at, used := set(nodes), line)
    read = {node.attrs["array"] for node in nodes if node.op in ("lookup", "row")}
    sources = recorded.sources.items()
    softmaxes = [node for node in recorded.softmaxes if node in used]
    return Trace(
        outputs,
        at.visible.node,
        {name: source for name, source in sources if name in read or source.row_length is not None},
        tuple(softmaxes if len(softmaxes) < 2 else {fingerprint(node): node for node in softmaxes}.values()),
    )


def _check_spec_is_obeyed(at: Position, nodes: set[Node], line: tuple[str, int]) -> None:
    if constant_of(at.visible) is not True and at.visible.node not in nodes:
        raise trace_error("the program ignores the spec's mask", "use where(at.visible, ..., ...)", line)
    if at._score is not None and nodes.isdisjoint(at._scored):
        raise trace_error("the program ignores the spec's score function", "use at.score(scores)", line)
    if at.sink is not None and at.sink.node not in nodes:
        raise trace_error("the program ignores the spec's sinks", "use softmax(..., sink=at.sink)", line)


def self_contained(function: Function) -> Function:
    """Promise that `function` captures nothing that can change, so that one trace serves every call."""
    function._self_contained = True  # type: ignore[attr-defined]
    return function


def is_self_contained(function: Function | None) -> bool:
    # functools.wraps copies the mark to a wrapper, which may capture anything.
    marked = getattr(function, "_self_contained", False) is True and not hasattr(function, "__wrapped__")
    return function is None or marked


def factory(call: str) -> Callable[[_Factory], _Factory]:
    """Mark a function that returns a mask or a score function, when it is called as `call`."""

    def mark(function: _Factory) -> _Factory:
        function._called_as = call  # type: ignore[attr-defined]
        return function

    return mark


def refuse_factory(subject: str, function: Any) -> None:
    call = getattr(function, "_called_as", None)
    if isinstance(call, str) and not hasattr(function, "__wrapped__"):
        raise ArgumentError(f"{subject} {call.partition('(')[0]}, which was not called; write {call}")

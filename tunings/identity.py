"""Says which attention a tuned schedule is for, in terms that outlast a release.

The traced graph's text changes with the compiler, so it is no key. An identity has the numbers and types that
a user chose, and the values that the program takes at fixed probes. Two spellings of one mask are then the
same attention. Stored records depend on `_probes` and `_value`, so to change either is to change the format.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from attnc.compiler.graph import Node, Output, Problem
from attnc.compiler.targets import Target

Samples = Sequence[float | None]  # None where a key is masked, or the value is no finite number

_PROBES = 192
_TOLERANCE = 1e-4  # a later tracer may fold constants in another order
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "floordiv", "mod", "neg", "abs", "xor")},
    **{op: getattr(operator, op) for op in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{op: getattr(math, op) for op in ("pow", "exp", "exp2", "log", "log2", "tanh", "sqrt", "sin", "cos")},
    "floor": math.floor,
    "ceil": math.ceil,
    "round": round,
    "min": min,
    "max": max,
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": lambda x: not x if isinstance(x, bool) else ~x,
    "shl": lambda x, count: x << min(count, 64),
    "shr": operator.rshift,
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "cast": lambda x: x,
    "where": lambda condition, x, y: x if condition else y,
    "softmax": lambda score, sink=0.0: score + sink + 1,
    "mix": operator.mul,
    **dict.fromkeys(("slice", "lse", "detach"), lambda x: x),
    "concat": lambda *parts: sum(part / count for count, part in enumerate(parts, 1)),
}
_TYPES: dict[str, Callable[[Any], Any]] = {"bool": bool, "i32": int, "i64": int, "f32": float}


def key_of(problem: Problem, target: Target, entry_name: str, stage: Problem | None = None) -> dict[str, Any]:
    """Return everything but the mathematics, as it is after a trip through JSON.

    `stage` is one launch of a backward entry. It is known by what it writes, whatever else is wanted.
    """
    nodes, (out, *others) = problem.nodes, _outputs(problem)
    operands = {
        node.attrs["array"]: node for node in nodes if node.op == "operand" and not node.attrs["block"]
    }
    blocks = {
        node.args[0].attrs.get("array"): node.args[1].attrs.get("block") for node in nodes if node.op == "mul"
    }
    lookups = {node.attrs["array"]: node for node in nodes if node.op in ("lookup", "row") and node.args}
    lists = problem.keys.lists
    tables = {f"{node.attrs['stored']}[{len(node.args)}]" for node in lookups.values() if _is_table(node)}
    return {
        "target": target.name,
        "entry": sorted(entry_name.split("+")),
        "q_heads": problem.q_heads,
        "kv_heads": problem.kv_heads,
        "arrays": {
            name: [node.attrs["stored"], node.columns, blocks.get(name)] for name, node in operands.items()
        },
        "out": [out.stored, out.value.columns, *(output.value.columns for output in others)],
        "tables": sorted(tables),
        "sinks": "sinks" in lookups,
        "page_size": problem.page_size,
        "ragged_queries": problem.queries.starts is not None,
        "batch_invariant": problem.batch_invariant,
        **({"lists": [lists.other_block, lists.block, lists.by_head, *lists.entries]} if lists else {}),
        **({"fp8_mma": True} if any(node.attrs.get("rounded") == "e4m3" for node in nodes) else {}),
        **({"launch": [stage.resident, *sorted(_written(stage))]} if stage else {}),
    }


def _written(stage: Problem) -> Iterator[str]:
    for each in stage.outputs:
        yield "added" if each.adds else f"{each.array}[{each.start}:{each.start + each.value.columns}]"
    yield from (f"{each.array} {each.value.dtype}" for each in stage.scatters)


def _outputs(problem: Problem) -> list[Output]:
    """The program's own, without the LSE."""
    return [output for output in problem.outputs if not output.heads_first]


def samples_of(problem: Problem) -> Samples:
    """Run the program on one query and one key at each probe."""
    nodes, samples = problem.nodes, []
    for probe in _probes(problem):
        values: dict[Node, Any] = {}
        for node in nodes:
            try:
                values[node] = _TYPES.get(node.dtype, float)(
                    _value(node, [values[a] for a in node.args], probe)
                )
            except (ArithmeticError, ValueError):
                values[node] = math.nan if node.dtype == "f32" else 0
        result = sum(values[output.value] * count for count, output in enumerate(_outputs(problem), 1))
        samples.append(float(f"{result:.7g}") if math.isfinite(result) else None)
    return samples


def agree(first: Samples, second: Samples) -> bool:
    return len(first) == len(second) and all(
        a is b if a is None or b is None else math.isclose(a, b, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
        for a, b in zip(first, second, strict=True)
    )


def _probes(problem: Problem) -> Iterator[dict[str, Any]]:
    """Distances run from 0 to about 2^17 by an eighth of an octave. Every fourth key is after its query."""
    for n in range(_PROBES):
        before, after = divmod(n - n // 4, 8), divmod(n // 4, 3)
        distance = -(1 + after[1] << after[0]) if n % 4 == 3 else (8 + before[1] << before[0]) // 8 - 1
        key = max(-distance, 0) + (n * n * 37) % (1 << n % 13)
        query, head = key + distance, n * 5 % problem.q_heads
        kv_len, q_offset = max(query, key) + 1 + n % 7, query // 2 * (n % 2)
        yield {
            "batch": n % 3,
            "head": head,
            "kv_head": head // (problem.q_heads // problem.kv_heads),
            "query": query,
            "key": key,
            "q_len": kv_len - q_offset,
            "kv_len": kv_len,
            "q_offset": q_offset,
            "kv_offset": 0,
            "in_second_list": False,
            "scale": 0.75,
            "dropout_p": 0.0,
            "product": (n * 29 % 97 - 48) / 128,  # of each column of a query with a key's
        }


def _is_table(lookup: Node) -> bool:
    return bool(lookup.attrs["array"].startswith("table"))


def _value(node: Node, args: list[Any], probe: dict[str, Any]) -> Any:
    if node.op == "constant":
        return node.attrs["value"]
    if node.op == "operand":
        return 1.0
    if node.op == "contract":
        return probe["product"] * node.args[0].columns * args[0] * args[1]
    if node.op == "reduce":
        return args[0] * (3 if node.attrs["kind"] == "sum" else 1.5)
    if node.op in ("lookup", "row"):
        if not _is_table(node):  # sinks, seeds and the scales of FP8, which the key tells apart
            return 1.0
        place = sum(args) if args else 1000  # a lookup with no index is a size, or a single number
        return math.sin(place) if node.dtype == "f32" else (place // 61 + 1) % 5 if args else place
    return _FUNCTIONS[node.op](*args) if args else probe[node.op]

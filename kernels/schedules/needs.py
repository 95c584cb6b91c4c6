"""What a schedule must know about a problem, and the roles that every target has."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.compiler.graph import KEYS, QUERIES, Problem, in_order
from attnc.compiler.schedule import Role

from .mask_reach import sees_old_keys

SOFTMAX = ("weights", "sum", "narrow", "totals")
_SPECIAL_FUNCTIONS = {"exp", "exp2", "log", "log2", "pow", "tanh", "sqrt", "rsqrt", "sin", "cos"}


@dataclass(frozen=True)
class Needs:
    depth: int
    value_depth: int
    group: int
    short: bool
    page_size: int | None
    widens: bool  # some operand must be converted or scaled before the MMA takes it
    is_f32: bool
    is_plain_fp8: bool  # every operand is e4m3, with no scales of its own
    keys_are_values: bool
    reads_arrays: bool  # at each key, which takes registers in the planner and in the softmax
    sees_old_keys: bool  # no mask hides keys long before the query, so a sequence costs as its length
    scores_by_position: bool  # as under ALiBi, which makes the last keys' scores the highest
    scores_by_function: bool  # some function of each score takes the special-function unit, as exp2 does

    @staticmethod
    def of(problem: Problem, short_queries: bool) -> Needs:
        nodes = list(in_order(problem.output))
        operands = [node for node in nodes if node.op == "operand"]
        keys, values = ({n.args[1].attrs["array"] for n in nodes if n.op == op} for op in ("contract", "mix"))
        return Needs(
            depth=max((node.attrs["depth"] for node in operands if node.shape[0] != KEYS), default=1),
            value_depth=problem.output.shape[1],
            group=problem.q_heads // problem.kv_heads,
            short=short_queries,
            page_size=problem.page_size,
            widens=any(node.attrs["stored"] != node.dtype or node.attrs.get("scales") for node in operands),
            is_f32=operands[0].dtype == "f32",
            is_plain_fp8=all(
                node.attrs["stored"] == "e4m3" and not node.attrs.get("scales") for node in operands
            ),
            keys_are_values=bool(keys & values),
            reads_arrays=any(node.op == "lookup" and node.shape[1] == KEYS for node in nodes),
            sees_old_keys=sees_old_keys(nodes),
            scores_by_function=any(
                node.op in _SPECIAL_FUNCTIONS and node.shape == (QUERIES, KEYS) for node in nodes
            ),
            scores_by_position=any(
                node.dtype == "f32" and term.dtype in ("i32", "i64") and term.shape[1] == KEYS
                for node in nodes
                for term in node.args
            ),
        )

    @property
    def deepest(self) -> int:
        return max(self.depth, self.value_depth)

    @property
    def is_latent(self) -> bool:
        """One deep tile serves as both keys and values."""
        return self.keys_are_values and self.value_depth == 512


def widener(needs: Needs, registers: int | None, warps: int = 4) -> tuple[Role, ...]:
    return (Role("widen", warps, ("widen", "widen.v"), registers),) if needs.widens else ()


def loaders(needs: Needs, registers: int | None, share_ring: bool = False) -> tuple[Role, ...]:
    """With V left to another warp, the first keeps up with small pages, and plans the next item sooner."""
    if share_ring or needs.keys_are_values:
        return (Role("load", 1, ("plan", "load", "load.v"), registers),)
    return Role("load", 1, ("plan", "load"), registers), Role("values", 1, ("load.v",), registers)

"""What a schedule must know about a problem, and the roles that every target has."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from attnc.compiler.graph import KEYS, QUERIES, Node, Problem, fingerprint, in_order, unsliced
from attnc.compiler.lang.opacity import is_marked
from attnc.compiler.lang.streaming import is_carried, late_nodes
from attnc.compiler.schedule import Role
from attnc.dtypes import ELEMENT_BITS, ELEMENT_BYTES
from attnc.runtime.signature import Lists

from .lists import SCALES, SMALLEST_TILE
from .mask_reach import is_mask, sees_old_keys

SOFTMAX = ("weights", "sum", "narrow", "totals")
_SPECIAL_FUNCTIONS = {"exp", "exp2", "log", "log2", "pow", "tanh", "sqrt", "rsqrt", "sin", "cos"}


class Tile(NamedTuple):
    """Something with columns that passes through shared memory."""

    step: str  # that makes it, without the part
    is_resident: bool
    columns: int  # padded
    element_bytes: float
    is_plain: bool = False  # its rows are not padded


@dataclass(frozen=True)
class Needs:
    depth: int
    widths: tuple[int, ...]  # of the accumulators
    products: int  # of queries with keys. Those that are only added up count once
    tiles: tuple[Tile, ...]
    mma_bytes: int
    computes_queries: bool  # more is done to them than a conversion
    # Each streamed array is loaded and widened once, for one product, and all or none of them are widened.
    is_regular: bool
    has_vectors: bool  # a value for each key is reduced from its columns
    row_values: int  # those, the same for each query, and reductions over the keys, which may cross roles
    joins_operands: bool  # an operand's columns are reduced, joined, or read from a table
    joins_outputs: bool  # the columns of an accumulator meet each other, or move
    group: int
    short: bool
    most_queries: int | None
    page_size: int | None
    widens: bool  # some streamed operand must be converted or computed before the MMA takes it
    is_plain_fp8: bool  # every operand is e4m3, with no scales of its own
    has_fp8_weights: bool
    has_4_bit_values: bool
    scaled_columns: int | None  # the most that share a block scale
    keys_are_values: bool
    reads_arrays: bool  # at each key, which takes registers in the planner and in the softmax
    sees_old_keys: bool  # no mask hides keys long before the query, so a sequence costs as its length
    scores_by_position: bool  # as under ALiBi, which makes the last keys' scores the highest
    scores_by_function: bool  # some function of each score takes the special-function unit, as exp2 does
    lists: Lists | None = None
    is_masked: bool = False
    joins_keys: bool = False  # from parts that are stored in two types
    joins_odd_queries: bool = False  # only the output needs their columns joined, and those are not whole 64s
    has_even_pieces: bool = False  # cut every 256 columns, each product's operands can be halved
    keeps_order: bool = False  # a row must meet every tile of keys in turn, in one accumulator

    @staticmethod
    def of(problem: Problem, short_queries: bool) -> Needs:
        nodes, products = problem.nodes, [node for node in problem.nodes if "rounded" in node.attrs]
        contracts, mixes = ([node for node in products if node.op == op] for op in ("contract", "mix"))
        late = late_nodes(*(output.value for output in problem.outputs))
        looped = list(in_order(*filter(is_carried, nodes)))
        operands = [node for node in looped if node.op == "operand"]
        rounded = max(
            (node.attrs["rounded"] for node in products), key=ELEMENT_BYTES.__getitem__, default="bf16"
        )
        wholes = _distinct(unsliced(arg)[0] for node in products for arg in node.args if arg.columns > 1)
        converted = {
            fingerprint(whole)
            for node in products
            for whole in (unsliced(arg)[0] for arg in node.args if arg.columns > 1)
            if whole.op != "operand" or whole.attrs["stored"] != node.attrs["rounded"]
        }
        widened = [node for node in wholes if fingerprint(node) in converted]
        vectors = [x for x in looped if x.attrs.get("over") == "column" and _reaches_pairs(x, looped)]
        loaded = _distinct(node for node in operands if not node.attrs["block"])
        scales = [node for node in operands if node.attrs["block"]]
        tiles = (
            *(_tile("load", node, ELEMENT_BITS[node.attrs["stored"]] / 8) for node in loaded),
            *dict.fromkeys(filter(None, map(_scales, scales))),
            *(_tile("widen", node, ELEMENT_BYTES[rounded]) for node in widened),
        )
        keys, values = (
            {name for node in each for name in _arrays(node.args[1])} for each in (contracts, mixes)
        )
        streamed = [node for node in wholes if node.shape[0] == KEYS]
        widens = any(node.shape[0] == KEYS for node in widened)
        has_vectors = any(KEYS in node.shape for node in vectors)
        sums = sum(node.op == "add" and _factors_of_product(node) is not None for node in looped)
        scores, widths = len(_distinct(contracts)) - sums, tuple(node.columns for node in _distinct(mixes))
        parts = [node for whole in streamed for node in (whole.args if _is_stored_key(whole) else [whole])]
        names = [_arrays(node) for node in parts]
        return Needs(
            depth=max((node.columns for node in wholes + loaded if node.shape[0] != KEYS), default=1),
            widths=widths,
            products=scores,
            tiles=tiles,
            mma_bytes=ELEMENT_BYTES[rounded],
            computes_queries=any(
                KEYS not in node.shape and node.op != "operand" for node in widened + vectors
            ),
            is_regular=(
                scores == len(widths) == 1
                and not has_vectors
                and "v" not in keys
                and sorted(names) == sorted([node.attrs["array"]] for node in loaded if node.shape[0] == KEYS)
                and (not widens or all(node in widened for node in streamed) or "k_rope" in keys)
            ),
            has_vectors=has_vectors,
            row_values=len(_distinct(vectors + [node for node in looped if node.attrs.get("over") == "key"])),
            joins_operands=any(
                _joins(node) or node.op == "row"
                for node in looped
                if node.op != "slice" and not _is_stored_key(node)
            ),
            joins_outputs=any(map(_joins, late)),
            joins_odd_queries=any(
                _joins(node) and node.args[0].shape[0] == QUERIES and node.args[0].columns % 64
                for node in set(nodes).difference(looped, late)
            ),
            group=problem.q_heads // problem.kv_heads,
            short=short_queries,
            most_queries=problem.most_queries,
            page_size=problem.page_size,
            widens=widens or has_vectors,
            is_plain_fp8=bool(wholes)
            and all(node.attrs.get("stored") == "e4m3" and node.op == "operand" for node in wholes),
            has_fp8_weights=any(node.attrs["rounded"] == "e4m3" for node in mixes),
            has_4_bit_values=any(node.attrs["stored"] == "e2m1" for node in loaded),
            scaled_columns=max((x.attrs["block"] for x in scales), default=None),
            keys_are_values=bool(keys & values),
            reads_arrays=any(node.op == "lookup" and node.shape[1] == KEYS for node in nodes)
            or problem.keys.lists is not None
            or (problem.maps_tiles and any(map(is_marked, nodes))),
            lists=problem.keys.lists,
            is_masked=any(map(is_mask, nodes)),
            joins_keys=any(map(_is_stored_key, streamed)),
            has_even_pieces=all(
                _is_in_even_pieces(x) for node in products for x in node.args if x.columns > 1
            ),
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
    def is_f32(self) -> bool:
        return self.mma_bytes == 4

    @property
    def has_narrow_keys(self) -> bool:
        return any(tile.element_bytes < 2 for tile in self.tiles if not tile.is_resident)

    def has_boxes_of(self, rows: int) -> bool:
        """A TMA copy cannot cross a page, and one of few rows takes less time than TMA needs to start it."""
        if self.lists and self.lists.block % SMALLEST_TILE:
            return False
        return self.page_size is None or self.page_size % rows == 0

    @property
    def value_depth(self) -> int:
        """Of all the accumulators."""
        return sum(map(_padded, self.widths)) if len(self.widths) > 1 else sum(self.widths)

    @property
    def deepest(self) -> int:
        return max(self.depth, self.value_depth)

    @property
    def suits_pairs(self) -> bool:
        """In a pair each CTA has half of K's rows and half of V's columns, so one tile cannot be both."""
        moves_columns = self.joins_operands or self.joins_outputs or self.computes_queries
        return self.is_regular and not (moves_columns or self.keys_are_values)

    @property
    def is_latent(self) -> bool:
        """One deep tile serves as both keys and values."""
        is_plain = self.is_regular and not (
            self.computes_queries or self.joins_operands or self.joins_outputs
        )
        return is_plain and self.keys_are_values and self.value_depth == 512


def _padded(columns: int) -> int:
    return columns + -columns % 64


def _distinct(nodes: Iterable[Node]) -> list[Node]:
    return list({fingerprint(node): node for node in dict.fromkeys(nodes)}.values())


def _arrays(node: Node) -> list[str]:
    """The arrays that are loaded to make it."""
    operands = (each.attrs for each in in_order(node) if each.op == "operand")
    return list(dict.fromkeys(attrs["array"] for attrs in operands if not attrs["block"]))


def _tile(kind: str, node: Node, element_bytes: float) -> Tile:
    name = ".".join([kind, *_arrays(node)[:1]])
    return Tile(name, node.shape[0] != KEYS, _padded(node.columns), element_bytes)


def _scales(node: Node) -> Tile | None:
    """Only those that fill whole words are copied."""
    count, size = -(-node.columns // node.attrs["block"]), ELEMENT_BITS[node.attrs["stored"]] // 8
    if count * size % 4:
        return None
    return Tile(f"load.{node.attrs['array']}", False, count, size, is_plain=True)


def _factors_of_product(node: Node) -> list[str] | None:
    """If MMAs into one accumulator make `node`, return what that is then multiplied by."""
    if node.op == "mul" and node.args[1].shape != (QUERIES, KEYS):
        inner = _factors_of_product(node.args[0])
        return None if inner is None else [*inner, fingerprint(node.args[1])]
    if node.op == "add":
        first, second = map(_factors_of_product, node.args)
        return first if first == second else None
    return [] if node.op == "contract" else None


def _is_stored_key(node: Node) -> bool:
    """Whether it joins the parts of a latent key that are stored in two types."""
    return node.op == "concat" and list(map(_arrays, node.args)) == [["k"], ["k_rope"]]


def _is_in_even_pieces(node: Node) -> bool:
    (whole, first), rest = unsliced(node), node.columns % 256
    return first % 256 == 0 and (not rest or (rest in (64, 128) and first + node.columns == whole.columns))


def _joins(node: Node) -> bool:
    return node.op in ("slice", "concat") or node.attrs.get("over") == "column"


def _reaches_pairs(vector: Node, nodes: list[Node]) -> bool:
    """Whether it meets the scores, and is not only used to compute an operand."""
    made = {vector}
    for node in nodes:
        if node.columns == 1 and not made.isdisjoint(node.args):
            made.add(node)
    return any(is_carried(node) and not made.isdisjoint(node.args[:1]) for node in nodes)


def widener(needs: Needs, registers: int | None, warps: int = 4) -> tuple[Role, ...]:
    steps = ("widen", "widen.v") if needs.is_regular else ("widen",)
    return (Role("widen", warps, steps, registers),) if needs.widens else ()


def own_queries(needs: Needs) -> tuple[str, ...]:
    """With no role for widening, the one that makes the weights computes the queries, while it is idle."""
    return ("widen",) if needs.computes_queries and not needs.widens else ()


def loaders(needs: Needs, registers: int | None, share_ring: bool = False) -> tuple[Role, ...]:
    """With V left to another warp, the first keeps up with small pages, and plans the next item sooner."""
    steps = tuple(dict.fromkeys(tile.step for tile in needs.tiles if tile.is_plain))
    scales = (Role(SCALES, 1, steps, registers),) if steps else ()
    if share_ring or needs.keys_are_values:
        return Role("load", 1, ("plan", "load", "load.v"), registers), *scales
    return Role("load", 1, ("plan", "load"), registers), Role("values", 1, ("load.v",), registers), *scales

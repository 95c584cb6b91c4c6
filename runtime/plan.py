"""A launch plan: what the host must do to run one entry, as plain data.

Every number in a plan is a *formula*: a Python expression made of names, numbers, `+ - * // %`,
comparisons, `a if c else b`, `min`, `max` and `cdiv`. A call binds these names:

- For each array `x`: `x` (its address, 0 if the call has none), `x_size0`, `x_size1`, ... and
  `x_stride0`, ... (in elements; sizes and strides are 0 if the call has none).
  - `q`, `k`, `v`, `out`: [batch, tokens, heads, depth]. A ragged array has a batch of 1, and a paged one
    is [pages, page_size, heads, depth]. Depth is contiguous; the address and the other strides are
    multiples of 16 bytes. An empty `k` or `v` still has an aligned address that can be read.
  - `k_rope`, `kv_scales`: where a program has them, laid out like `k`; the scales may have any strides.
  - `lse`: f32 [batch or 1, heads, tokens]; optional.
  - `q_lens`, `kv_lens`, `q_offsets`, `kv_offsets`: i32 [batch]; optional.
  - `cu_seqlens_q`, `cu_seqlens_k`: i32 [batch + 1]. `page_table`: i32 [batch, max_pages].
  - Every array that the program looks up, under the name in its `lookup` node. Never empty.
- `batch`, `scale`, `l2_bytes`, `num_splits` (0 to let the kernel choose).
- `sm_count`: the GPU's SMs, but no more than the CTAs of the clusters that fit at once, if a launch has any.
- `adds_new_keys`: 1 if `kv_lens` leaves out one key for each of the sequence's queries, else 0.
- `q_offset` and `kv_offset`, used where `q_offsets` or `kv_offsets` is absent; `has_q_offset` is 0 or 1.
- `partial_out`, `partial_max`, `partial_sum`: the addresses of contiguous f32 arrays for each split's
  results, [batch or 1, tokens, heads, num_splits] (`partial_out`: and depth), or all 0. They need
  `num_splits` above 0.
- For a merge: `parts`, [parts, batch or 1, tokens, heads, depth], and `part_lses`, f32
  [parts, batch or 1, heads, tokens], both with any strides; `out`, `lse` and `sinks` as above.
- `workspace`: the address of `workspace_bytes` bytes of any content, aligned to 256.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

Formula = str


@dataclass(frozen=True)
class Scalar:
    kind: str  # "i32", "i64", "f32" or "pointer"
    value: Formula


@dataclass(frozen=True)
class TensorMap:
    """A tiled tensor map, passed by value. Reads out of bounds give zeros."""

    address: Formula
    element_bytes: int
    dims: tuple[Formula, ...]  # innermost first
    strides: tuple[Formula, ...]  # in bytes, of dims[1:]
    box: tuple[int, ...]
    swizzle: int


@dataclass(frozen=True)
class Launch:
    function: str
    grid: tuple[Formula, ...]  # x, y, z; skipped if any is 0
    threads: int
    shared_bytes: int
    parameters: tuple[Scalar | TensorMap, ...]
    roles: dict[str, tuple[int, ...]]  # each role's first warp, and one past its last
    cluster: int = 1  # CTAs along x
    # May start before the plan's previous launch ends, and waits for that by itself. Ignored if that one is
    # skipped: it would then overlap whatever writes its inputs.
    overlaps: bool = False


@dataclass(frozen=True)
class Plan:
    workspace_bytes: Formula
    zeroed_bytes: Formula  # cleared at the workspace's start before the first launch; a multiple of 4
    launches: tuple[Launch, ...]  # in stream order

    @staticmethod
    def from_data(data: dict[str, Any]) -> Plan:
        """Invert `dataclasses.asdict`, also after a trip through JSON."""
        launches = tuple(_launch(launch) for launch in data["launches"])
        return Plan(data["workspace_bytes"], data["zeroed_bytes"], launches)


def _frozen(data: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in data.items()}


def _launch(data: dict[str, Any]) -> Launch:
    parameters = [Scalar(**p) if "kind" in p else TensorMap(**_frozen(p)) for p in data["parameters"]]
    return Launch(**_frozen({**data, "parameters": parameters, "roles": _frozen(data["roles"])}))

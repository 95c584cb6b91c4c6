"""Turns a manifest of format 1 into one of format 2. It had a fixed list of arrays, and no declarations."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from attnc.compiler.lang.sources import Source
from attnc.kernels import latent
from attnc.kernels.signatures import Batch, Written, attention_signature, head_scale, plain_operands
from attnc.runtime.plan import Plan
from attnc.runtime.signature import Array, Declaration

Data = dict[str, Any]

# Its kernels stored a split's result before anything that follows the product with the values.
_STALE_PARTIALS = "this bundle's partials lack v_scale, or whatever follows `@ v`; build it again"
# Some plans had the host clear a counter at the workspace's start. It becomes an array of one zero.
_FIRST_SCRATCH, _COUNTER = (
    '"(0 or workspace + 0)"',
    Array("claimed", None, ("i32",), (), "write", otherwise="0"),
)


def _scales(batch: Batch, old: Data) -> Iterator[Declaration]:
    """Its kernels read a scale by head alone."""
    yield from head_scale("q_scale", old["dtype"], batch.q_heads, "q")
    for name in ("k_scale", "v_scale"):
        yield from head_scale(name, old["kv_dtype"], batch.kv_heads, "cache")


def upgrade(manifest: Data) -> Data:
    old, program = manifest["signature"], manifest["program"]
    sizes = [old[field] for field in ("q_heads", "kv_heads", "head_dim", "v_head_dim", "out_depth")]
    if not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError("its signature has a size that is not a positive integer")
    batch = Batch(*(old[field] for field in ("q_heads", "kv_heads", "ragged", "max_q_len", "page_size")))
    form = None if manifest["cache_format"] is None else latent.find_format(manifest["cache_format"])
    fields = (old[field] for field in ("dtype", "kv_dtype", "head_dim", "v_head_dim", "reads_v"))
    no_softmax = "" if old["has_lse"] else "the program has no softmax; drop it"
    is_bare = program["nodes"][program["output"]]["op"] == "mix"
    signature = attention_signature(
        batch,
        latent.declarations(batch, form) if form else (*plain_operands(batch, *fields), *_scales(batch, old)),
        [Written(old["out_dtype"], old["out_depth"])],
        sinks=old["sinks"],
        tables={table["array"]: Source(**table) for table in program["tables"]},
        no_lse=no_softmax,
        no_partials=no_softmax or ("" if is_bare else _STALE_PARTIALS),
        labels=latent.LABELS if form else None,
    )
    if any(
        entry["plan"]["zeroed_bytes"] != "0" for target in manifest["targets"] for entry in target["entries"]
    ):
        signature = replace(signature, declarations=(*signature.declarations, _COUNTER))
    names = form.views() if form else {}
    # A kernel tests these addresses even if no call may give them.
    names |= (
        {}
        if old["has_lse"] and is_bare
        else dict.fromkeys(("partial_out", "partial_max", "partial_sum"), "0")
    )
    targets = [
        {**target, "entries": [{**entry, "plan": _plan(entry["plan"], names)} for entry in target["entries"]]}
        for target in manifest["targets"]
    ]
    return {
        "name": manifest["name"],
        "cache_format": manifest["cache_format"],
        "signature": signature.to_data(),
        "program": {**program, "outputs": [program["output"]]},
        "targets": targets,
        "backward": None,
    }


def _plan(plan: Data, names: dict[str, str]) -> Data:
    if plan["zeroed_bytes"] != "0":
        plan = json.loads(json.dumps(plan).replace(_FIRST_SCRATCH, f'"{_COUNTER.name}"'))
    return asdict(Plan.from_data(plan).substituted(names))

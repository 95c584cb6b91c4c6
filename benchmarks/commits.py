"""What the comparisons with another commit share. Each tree compiles in its own process, by public calls."""

from __future__ import annotations

import dataclasses
import io
import json
import os
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
Fields = dict[str, Any]  # a spec as JSON: its functions are named by "variant" and "window"


def check_out(commit: str, folder: Path) -> None:
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    for package in (path.parent.name for path in folder.glob("*/__init__.py")):
        link = folder / "attnc" / package
        if package != "attnc" and not link.exists():  # 34e6c22 has no links
            link.symlink_to(folder / package)


def start_in(tree: Path, arguments: list[str], orders: Any) -> subprocess.Popen[bytes]:
    """Run a script with that tree's attnc. It gets the orders from `read_orders`."""
    variables = os.environ | {"PYTHONPATH": str(tree), "ATTNC_TUNING_DIR": "off"}
    child = subprocess.Popen([sys.executable, *arguments], stdin=subprocess.PIPE, env=variables)
    assert child.stdin is not None
    with child.stdin:
        child.stdin.write(json.dumps(orders).encode())
    return child


def read_orders() -> Any:
    import attnc

    assert Path(attnc.__file__).is_relative_to(os.environ["PYTHONPATH"]), "another attnc was imported"
    return json.load(sys.stdin)


def forward_cases() -> Iterator[tuple[str, Fields]]:
    """Yield the name and the spec of each of the benchmark's cases that is one call with no lists."""
    from attnc.commands.bench.cases import CASES

    for case in (each for each in CASES.values() if not (each.trains or each.has_block_mask or each.listed)):
        fields: Fields = {"variant": case.variant, "window": case.window, "page_size": case.page_size}
        fields |= {"max_q_len": case.q_len if case.is_decode else None}
        if case.cache:
            fields |= {"heads": case.q_heads, "cache": case.cache}
        else:
            fields |= {"q_heads": case.q_heads, "kv_heads": case.kv_heads, "ragged": case.ragged}
            fields |= {"head_dim": case.depth, "v_head_dim": case.v_depth}
            is_plain = case.kv_format in (None, "e4m3")
            fields |= {"kv_dtype": case.kv_format} if is_plain else {"cache": case.kv_format}
            fields |= {"dtype": "e4m3", "fp8_mma": True} if case.fp8_mma else {}
        yield case.name, fields


def spec_from(fields: Fields) -> Any:
    """Return None if this tree is older than one of the fields."""
    import attnc

    masks, scores, causal, fields = attnc.masks, attnc.scores, attnc.masks.causal(), dict(fields)
    ids, slopes = (
        attnc.table(name="ids", dtype="i32", ndim=2),
        attnc.table(name="slopes", dtype="f32", ndim=1),
    )
    variants: dict[str, Fields] = {
        "full": {},
        "causal": {"mask": causal},
        "window": {"mask": masks.sliding_window(max(fields.pop("window", 0) - 1, 0))},
        "softcap": {"mask": causal, "score": scores.softcap(50.0)},
        "alibi": {"mask": causal, "score": scores.alibi(slopes)},
        "documents": {"mask": masks.all_of(causal, masks.document(ids))},
    }
    functions = variants[fields.pop("variant", "full")]
    kind = attnc.MLADecode if "cache" in fields and "q_heads" not in fields else attnc.Attention
    is_known = fields.keys() <= {field.name for field in dataclasses.fields(kind)}
    return kind(**fields, **functions) if is_known else None

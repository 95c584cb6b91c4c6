"""Compare the machine code of the benchmark's and the default schedules' kernels with another commit's.

python benchmarks/compare_sass.py COMMIT [PATTERN]

It needs no GPU, and exits with 1 if any function differs. PATTERN picks kernels by their printed names.
"""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from commits import ROOT, Fields, check_out, forward_cases, read_orders, spec_from, start_in

MAIN_TARGETS, EVERY_TARGET = ("sm_90a", "sm_100a"), ("sm_90a", "sm_100a", "sm_80")
DECODE = {"page_size": 16, "max_q_len": 1}
# What the benchmark leaves out: the spec's fields, the entry (None for the main one), and the targets.
OTHERS: dict[str, tuple[Fields, str | None, tuple[str, ...]]] = {
    "causal": ({"variant": "causal"}, None, ("sm_80",)),
    "decode": (DECODE, None, ("sm_80",)),
    "deep": ({"head_dim": 512}, None, ("sm_80",)),
    "long-split": ({"variant": "causal", "sinks": True}, "long+split", EVERY_TARGET),
    "short-whole": (DECODE, "short", MAIN_TARGETS),
    "any-scale": ({"head_dim": 72}, "long+any_scale", MAIN_TARGETS),
    "f32": ({"dtype": "f32", "head_dim": 64}, None, EVERY_TARGET),
    "e4m3": ({"dtype": "e4m3"}, None, EVERY_TARGET),
    "MLA-blocks": ({"cache": "fp8_block64"}, None, MAIN_TARGETS),
    "MLA-token": ({"cache": "fp8_token", "heads": 16}, None, MAIN_TARGETS),
}
Order = tuple[str, Fields, str | None, str]  # a name, fields, an entry and a target


def orders() -> Iterator[Order]:
    seen = []
    for name, fields in forward_cases():
        if fields not in seen:
            seen.append(fields)
            yield from ((f"{name} {target}", fields, None, target) for target in MAIN_TARGETS)
    for name, (fields, entry, targets) in OTHERS.items():
        yield from ((f"{name} {target}", fields, entry, target) for target in targets)


def compile_all(folder: Path) -> None:
    """Runs on either tree."""
    import attnc

    for name, fields, entry, target in read_orders():
        if spec := spec_from(fields):
            kernel = attnc.compile(spec, target)
            (folder / name).write_bytes(kernel.entries[entry].cubin if entry else kernel.cubin)


def functions_of(cubin: Path) -> dict[str, list[str]]:
    from attnc.commands.explain.sass import disassemble

    _, *pieces = re.split(
        r"^\s*\.section\s+([^,\s]+).*$", disassemble(cubin.read_bytes()), flags=re.MULTILINE
    )
    return {
        section.removeprefix(".text."): re.findall(r"/\*[0-9a-f]+\*/\s+([^;]*);", code)
        for section, code in zip(pieces[::2], pieces[1::2])
        if section.startswith(".text.")
    }


def differences(old: Path, new: Path) -> Iterator[str]:
    if old.read_bytes() == new.read_bytes():
        return
    before, after = functions_of(old), functions_of(new)
    for name in sorted(before.keys() | after.keys()):
        codes = before.get(name, []), after.get(name, [])
        if codes[0] != codes[1]:
            was, now = (
                Counter(re.sub(r"^@\S+\s+", "", x).split()[0].split(".")[0] for x in c) for c in codes
            )
            now.subtract(was)
            changes = [f"{opcode} {count:+}" for opcode, count in sorted(now.items()) if count]
            mix = ", ".join(changes) or "the same opcodes"
            yield f"{name}: {len(codes[0])} to {len(codes[1])} instructions ({mix})"


def compare(commit: str, pattern: str) -> int:
    wanted = [order for order in orders() if re.search(pattern, order[0])]
    with tempfile.TemporaryDirectory(prefix="attnc-") as scratch:
        other, old, new = (Path(scratch, name) for name in ("tree", "old", "new"))
        check_out(commit, other)
        children = []
        for tree, folder in ((other, old), (ROOT, new)):
            folder.mkdir()
            children.append(start_in(tree, [__file__, "--compile-into", str(folder)], wanted))
        if sum(child.wait() != 0 for child in children):
            return 2
        wanted = [order for order in wanted if (old / order[0]).exists()]
        changed = {name: found for name, *_ in wanted if (found := list(differences(old / name, new / name)))}
    for name, found in changed.items():
        print(name, *found, sep="\n  ")
    print(f"{len(wanted) - len(changed)} of {len(wanted)} kernels have the same machine code as at {commit}")
    return int(bool(changed))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--compile-into"]:
        sys.exit(compile_all(Path(sys.argv[2])))
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("commit")
    parser.add_argument("pattern", nargs="?", default="")
    sys.exit(compare(**vars(parser.parse_args())))

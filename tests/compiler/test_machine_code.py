"""The SASS of the benchmark cases' kernels, under their default schedules."""

import importlib.util
from pathlib import Path

import pytest

from attnc._bench.cases import CASES

# The script that prints these figures for the docs is no part of the package.
_spec = importlib.util.spec_from_file_location(
    "machine_code", Path(__file__).parents[2] / "benchmarks/machine_code.py"
)
sass = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sass)

# 1.25 times FlashAttention-4's 502.
MOST_INSTRUCTIONS_AT_DEPTH_128 = 627
MOST_INSTRUCTIONS_A_SCORE = 8
CENTRAL = {("P3", False), ("P6", False), ("D1", True)}
# P4 differs from P3, and D2 to D4 from D1, only in lengths, which are not compiled in.
DISTINCT = [name for name in sass.NAMES if name not in ("P4", "D2", "D3", "D4")]
ENTRIES = [
    pytest.param(
        name, split, id=name + "+split" * split, marks=() if (name, split) in CENTRAL else pytest.mark.slow
    )
    for name in DISTINCT
    for split in (False, True)
]


@pytest.mark.parametrize(("name", "split"), ENTRIES)
@pytest.mark.parametrize("target", ["sm_100a", "sm_90a"])
def test_tensor_cores_and_tma_without_spills_or_warnings(target, name, split):
    entry = sass.compiled_entry(name, target, split)
    assert (entry.report.spill_bytes, entry.report.warnings) == (0, ())
    opcodes = {instruction.opcode for instruction in sass.control_flow(sass.disassemble(entry.cubin))}
    wanted = {"UTCHMMA", "UTMALDG", "LDTM"} if target == "sm_100a" else {"HGMMA", "UTMALDG"}
    assert wanted <= {opcode.partition(".")[0] for opcode in opcodes}
    paired = target == "sm_100a" and CASES[name].depth >= 256
    assert any(opcode.startswith("UTCHMMA.2CTA") for opcode in opcodes) == paired


@pytest.mark.parametrize(("name", "split"), ENTRIES)
def test_softmax_loop_on_blackwell(name, split):
    entry = sass.compiled_entry(name, "sm_100a", split)
    schedule, loops = entry.report.schedule, sass.softmax_loops(sass.disassemble(entry.cubin))
    assert len(loops) >= schedule.row_tiles
    # The role's 128 threads share the tile.
    scores = schedule.query_rows * schedule.key_rows // 128
    for loop in loops:
        assert sass.scores_loaded(loop) == scores
        assert sass.count(loop, "MUFU.EX2") >= scores * (1 - schedule.polynomial_share)
        assert loop.total() <= MOST_INSTRUCTIONS_A_SCORE * scores
        if name == "P3":
            assert (scores, sass.count(loop, "LDTM")) == (128, 4)
            assert loop.total() <= MOST_INSTRUCTIONS_AT_DEPTH_128


def test_the_count_skips_optional_code_and_follows_jumps():
    lines = [
        "MUFU.EX2 R0, R0",
        ".L_x_0:",
        "LDTM.x32 R4, tmem[UR4]",
        "@P0 BRA `(.L_x_1)",
        "FSEL R4, R4, -INF, P1",
        ".L_x_1:",
        "MUFU.EX2 R4, R4",
        "MUFU.EX2 R5, R5",
        "BRA `(.L_x_3)",
        ".L_x_2:",
        "BRA.U UP0, `(.L_x_0)",
        "EXIT",
        ".L_x_3:",
        "STTM.x16 tmem[UR4], R4",
        "BRA `(.L_x_2)",
    ]
    listing = "\n".join(line if line[0] == "." else f"  /*0000*/  {line} ;" for line in lines)
    assert sass.softmax_loops(listing, exponentials=2) == [
        {"LDTM.x32": 1, "BRA": 3, "MUFU.EX2": 2, "STTM.x16": 1, "BRA.U": 1}
    ]

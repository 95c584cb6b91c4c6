"""The SASS of the benchmark cases' kernels and of every MLA variant, under their default schedules."""

import importlib.util
from pathlib import Path

import pytest

from attnc.commands.explain import loops, sass
from attnc.compiler.ptxas import assemble
from attnc.passes.attn.combine import CTAS_PER_SM

from ..simulator.own_case import OwnCase
from ..support.inputs import latent
from .wgmma_operands import overwritten_in_flight

# The script that prints these figures for the docs is no part of the package.
_spec = importlib.util.spec_from_file_location(
    "machine_code", Path(__file__).parents[2] / "benchmarks/machine_code.py"
)
script = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(script)

FLASH_ATTENTION_4 = {"instructions": 502, "MUFU": 113}  # in its loop at depth 128
MOST_INSTRUCTIONS_A_SCORE, FROM_SCORES = 8, 32
CENTRAL = {("P3", False), ("P6", False), ("D1", True), ("MLA-bf16-128", True), ("MLA-fp8_native-16", False)}
# P4 differs from P3, and D2 to D4 from D1, only in lengths, which are not compiled in.
DISTINCT = [name for name in script.NAMES if name not in ("P4", "D2", "D3", "D4")]


def entries(names, splits=(False, True)):
    return [
        pytest.param(
            name,
            split,
            id=name + "+split" * split,
            marks=() if (name, split) in CENTRAL else pytest.mark.slow,
        )
        for name in names
        for split in splits
    ]


def kinds_without_spills_or_warnings(entry):
    assert (entry.report.spill_bytes, entry.report.warnings) == (0, ())
    code = sass.code_of(entry.cubin)
    return {instruction.kind for instruction in code}, code


@pytest.mark.parametrize(("name", "split"), entries(DISTINCT))
@pytest.mark.parametrize("target", ["sm_100a", "sm_90a"])
def test_tensor_cores_and_tma_without_spills_or_warnings(target, name, split):
    kinds, code = kinds_without_spills_or_warnings(script.compiled_entry(name, target, split))
    assert kinds >= ({"UTCHMMA", "UTMALDG", "LDTM"} if target == "sm_100a" else {"HGMMA", "UTMALDG"})
    paired = target == "sm_100a" and script.ALL_CASES[name].depth > 128
    assert any(instruction.opcode.startswith("UTCHMMA.2CTA") for instruction in code) == paired


@pytest.mark.parametrize(("name", "split"), entries(script.LATENT))
def test_mla_on_blackwell_without_spills_or_warnings(name, split):
    kinds, _ = kinds_without_spills_or_warnings(script.compiled_entry(name, "sm_100a", split))
    mma = "UTCQMMA" if script.LATENT[name].cache == "fp8_native" else "UTCHMMA"
    assert kinds >= {mma, "UTMALDG", "LDTM"}


@pytest.mark.parametrize(("name", "split"), entries([*DISTINCT, *script.LATENT]))
@pytest.mark.parametrize("target", ["sm_100a", "sm_90a"])
def test_no_variable_is_in_local_memory(target, name, split):
    assert sass.local_accesses(sass.code_of(script.compiled_entry(name, target, split).cubin)) == 0


@pytest.mark.parametrize(("name", "split"), entries(["D1", "D6", "MLA-bf16-128"], splits=[True]))
@pytest.mark.parametrize("target", ["sm_100a", "sm_90a"])
def test_the_combine_takes_one_wave(target, name, split):
    entry = script.compiled_entry(name, target, split)
    allocated = -(-assemble(entry.ptx, target).registers["combine"] // 8) * 8
    assert allocated * entry.plan.launches[-1].threads * CTAS_PER_SM <= 65_536


@pytest.mark.parametrize(("name", "split"), entries([*DISTINCT, *script.LATENT]))
def test_softmax_loop_on_blackwell(name, split):
    entry = script.compiled_entry(name, "sm_100a", split)
    schedule, found = entry.report.schedule, loops.softmax_loops(sass.code_of(entry.cubin))
    assert len(found) == schedule.row_tiles
    scores = script.scores_of_a_thread(entry)
    for loop in found:
        # The loop is one whole tile's. One more exponential follows the row's maximum.
        assert sass.tmem_words_loaded(loop) >= scores
        assert scores * (1 - schedule.polynomial_share) <= sass.count(loop, "MUFU.EX2") <= scores + 1
        if scores >= FROM_SCORES:
            assert loop.total() <= MOST_INSTRUCTIONS_A_SCORE * scores
        if name == "P3":
            assert (scores, sass.count(loop, "LDTM")) == (128, 4)
            assert loop.total() < FLASH_ATTENTION_4["instructions"]
            assert sass.count(loop, "MUFU") <= FLASH_ATTENTION_4["MUFU"]


@pytest.mark.parametrize(("name", "split"), entries(script.LATENT, splits=[False]))
def test_mla_on_blackwell_overlaps_its_softmax_with_loads_and_mmas(name, split):
    case = script.LATENT[name]
    arguments = latent([700 if case.q_heads <= 64 else 2800], heads=case.q_heads, cache=case.cache)
    trace = (
        OwnCase("sm_100a", arguments, ctas=1 + (case.q_heads > 64))
        .run(seed=4, policy="late", trace=True)
        .trace
    )
    # The first and last key tiles have nothing to overlap with.
    assert trace.overlap("ex2", "tma_load", "mma") >= 0.5


@pytest.mark.parametrize(("name", "split"), entries([*DISTINCT, *script.LATENT]))
def test_no_wgmma_operand_is_overwritten_in_flight(name, split):
    assert not overwritten_in_flight(sass.code_of(script.compiled_entry(name, "sm_90a", split).cubin))


@pytest.mark.parametrize(("pending", "faults"), [("0x0", 0), ("0x1", 1)])
def test_an_overwritten_operand_is_found(pending, faults):
    rows = [
        ("HGMMA.64x64x16.F32", ("R24", "R8", "gdesc[UR4]", "R24", "gsb0")),
        ("WARPGROUP.DEPBAR.LE", ("gsb0", pending)),
        ("LDS.64", ("R10", "[R0]")),
    ]
    code = [
        sass.Instruction(name, "", operands, (), (at + 1) % 3) for at, (name, operands) in enumerate(rows)
    ]
    assert len(overwritten_in_flight(code)) == faults

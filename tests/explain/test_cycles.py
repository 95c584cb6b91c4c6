"""The cycle model, against figures worked out by hand and against published measurements of single MMAs."""

from collections import Counter

import pytest

import attnc
from attnc._entries import Entries
from attnc._spec import trace_spec
from attnc.commands.explain import cycles, dispatch, sass
from attnc.commands.explain.mixes import mixes_of
from attnc.commands.explain.stages import Inputs
from attnc.commands.explain.structure import Product, Role, structure_of
from attnc.compiler.targets import TARGETS

from .entries import causal, inputs_of
from .listings import ARRIVE, WAIT, code

B200 = cycles.card_for(TARGETS["sm_100a"])
KEYS = VALUES = QUERIES_OF_64_ROWS = 64 * 64 * 2  # bytes


def estimate(target, q_len=8192, **fields):
    return cycles.estimate(*inputs_of(causal(target, **fields)), q_len=q_len)


@pytest.mark.parametrize(
    ("target", "tensor", "operand_bytes"),
    [
        # Each of two warpgroups reads its own queries, and all of K and V.
        ("sm_90a", 512, 2 * (QUERIES_OF_64_ROWS + KEYS + VALUES)),
        ("sm_100a", 256, 2 * QUERIES_OF_64_ROWS + KEYS + VALUES),
    ],
)
def test_each_unit_by_hand(target, tensor, operand_bytes):
    found = estimate(target)
    assert found.cycles["tensor"] == tensor
    # One exponential a score, and one for each row's maximum in each thread that holds a part of the row.
    assert 128 * 64 / 16 < found.cycles["sfu"] <= (128 * 64 + 128 * 4) / 16
    assert 3 * 128 * 64 / 128 < found.cycles["issue"] < 12 * 128 * 64 / 128
    assert 0 <= found.cycles["smem"] - (operand_bytes + KEYS + VALUES) / 128 < 40
    assert found.pairs == 128 * 64
    assert found.per_pair == max(found.cycles.values()) / found.pairs


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_a_guessed_maximum_costs_one_exponential_a_score(target):
    assert estimate(target, rescale_threshold=8.0, guess_maximum=True).cycles["sfu"] == 128 * 64 / 16


def test_few_queries_leave_rows_empty_and_share_no_reads():
    found = estimate("sm_90a", q_len=1)
    assert found.pairs == 64
    # Each of the two heads has a work item, and one of them finds the keys in L2.
    seconds = found.cycles["memory"] / 1830e6
    assert seconds == pytest.approx((KEYS + VALUES) / 2 / (3.35e12 / 132))


def test_a_polynomial_moves_work_from_special_functions_to_issue():
    plain, shared = estimate("sm_100a"), estimate("sm_100a", polynomial_share=0.25)
    assert plain.limit == "sfu"
    assert plain.cycles["sfu"] - shared.cycles["sfu"] == 128 * 64 / 4 / 16
    assert shared.cycles["issue"] > plain.cycles["issue"]


@pytest.mark.parametrize(
    ("rows", "columns", "measured"),
    # BF16 with both operands in shared memory. The first three are from SemiAnalysisAI/microbench-blackwell,
    # and the weight-stationary rest from KevinZeng08's fork of it.
    [(128, 64, 48.6), (128, 128, 64.6), (128, 256, 128.6), (64, 64, 32.5), (64, 256, 80.5), (32, 256, 76.5)],
)
def test_rates_agree_with_published_times_of_one_mma(rows, columns, measured):
    product = Product(rows, columns, 16, 2, smem_bytes=(rows + columns) * 16 * 2)
    predicted = max(cycles.tensor_cycles(product, B200), product.smem_bytes / cycles.SMEM_BYTES_A_CYCLE)
    assert 0.94 * measured < predicted <= measured


def test_a_pair_shares_its_right_operands():
    pair, alone = (
        structure_of(inputs_of(attnc.compile(spec, "sm_100a", schedule))).trip
        for spec in [attnc.Attention(q_heads=1, kv_heads=1, head_dim=128)]
        for base in [causal("sm_100a").report.schedule]
        for schedule in (base.replace(ctas=2), base)
    )
    assert 2 * pair.loaded_bytes == alone.loaded_bytes == 2 * 64 * 128 * 2
    assert [product.smem_bytes for product in alone.products] == [(128 + 64) * 256, 64 * 256]
    assert [product.smem_bytes for product in pair.products] == [(128 + 32) * 256, 32 * 256]
    assert [product.columns for product in pair.products] == [64, 128]


def test_loads_and_stores_of_shared_memory_cost_their_width():
    mix = Counter({"LDS": 1, "LDS.U8": 1, "STS.64": 1, "LDS.128": 2, "LDSM.16.MT88.4": 1, "LDG.E.128": 9})
    assert cycles.smem_bytes(mix) == 128 + 128 + 256 + 2 * 512 + 512


@pytest.mark.parametrize(("page_size", "copies"), [(None, 2), (16, 8), (1, 128)])
def test_a_copy_stops_at_a_page(page_size, copies):
    spec = attnc.Attention(q_heads=1, kv_heads=1, head_dim=64, page_size=page_size)
    entries = Entries(spec, trace_spec(spec), TARGETS["sm_100a"], causal("sm_100a").report.schedule)
    assert structure_of(Inputs(*entries.inputs(entries.main))).trip.copies == copies


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "least"),
    [
        (attnc.MLADecode(), 0.8),
        (attnc.MLADecode(cache="fp8_native"), 0.85),
        (attnc.Attention(page_size=1, max_q_len=1), 0.9),
        (attnc.Attention(q_heads=8, kv_heads=1, head_dim=512, page_size=1, max_q_len=1), 0.9),
    ],
)
def test_blackwell_defaults_are_estimated_near_the_roofline(spec, least):
    found = cycles.estimate(*inputs_of(attnc.compile(spec, "sm_100a")), q_len=1)
    assert least <= found.roofline_share <= 1


@pytest.mark.slow
@pytest.mark.parametrize("indices", [None, "slots"])
def test_656_byte_tokens_are_estimated_near_the_time_of_bf16(indices):
    specs = attnc.MLADecode(cache="fp8_flashmla", indices=indices), attnc.MLADecode()
    narrow, wide = (cycles.estimate(*inputs_of(attnc.compile(x, "sm_100a")), q_len=1) for x in specs)
    assert narrow.per_pair <= 1.1 * wide.per_pair


def test_sm_80_has_no_model():
    with pytest.raises(attnc.Error, match="no cycle model for sm_80"):
        cycles.card_for(TARGETS["sm_80"])


def test_each_role_gets_its_own_loop():
    kernel = causal("sm_100a")
    mixes = mixes_of(sass.code_of(kernel.cubin), structure_of(inputs_of(kernel)).roles)
    marks = ("MUFU.EX2", "UTCHMMA", "UTMALDG")
    assert {name: [sass.count(mix, mark) for mark in marks] for name, mix in mixes.items()} == {
        "softmax": [65, 0, 0],
        "correction": [0, 0, 0],
        "mma": [0, 8, 0],
        "load": [0, 0, 2],
    }


def two_roles(*between):
    return code(
        "S2R R0, SR_TID.X",
        "SHF.R.U32.HI R1, RZ, 0x5, R0",
        "R2UR UR4, R1",
        *between,
        "UISETP.GT.U32.AND UP0, UPT, UR4, 0x3, UPT",
        "PLOP3.LUT P0, PT, PT, PT, UP0, 0x80, 0x0",
        "@P0 BRA `(.L_x_1)",
        ".L_x_0:",
        *[WAIT, "FADD R4, R4, R4", ARRIVE] * 2,
        "@P1 BRA `(.L_x_0)",
        "EXIT",
        ".L_x_1:",
        *[WAIT, "FMUL R4, R4, R4", ARRIVE],
        "@P1 BRA `(.L_x_1)",
        "EXIT",
    )


def test_a_loop_that_was_unrolled_counts_once():
    roles = (Role("adds", range(4), None, (), waits=1), Role("multiplies", range(4, 5), None, (), waits=1))
    mixes = mixes_of(two_roles(), roles)
    assert [(mix["FADD"], mix["FMUL"]) for mix in mixes.values()] == [(1, 0), (0, 1)]


@pytest.mark.parametrize("overwrite", ["ULDC.64 UR3, c[0x0][0x198]", "@UP1 UMOV UR4, 0x9"])
def test_a_number_that_may_be_overwritten_decides_no_branch(overwrite):
    listing = two_roles(overwrite)
    assert len(dispatch.reachable(listing, 0)) == len(listing)

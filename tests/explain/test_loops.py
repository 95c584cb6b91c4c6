"""Finding key loops in machine code."""

import pytest

import attnc
from attnc.commands.explain import loops, sass

from .listings import ARRIVE, WAIT, code, section

SYNCS = {WAIT.split()[0]: 1, ARRIVE.split()[0]: 1}


def trips(listing):
    return [loops.trip(listing, loop) for loop in loops.key_loops(listing)]


def test_a_trip_skips_optional_code_and_follows_jumps():
    listing = code(
        "MUFU.EX2 R0, R0",
        ".L_x_0:",
        WAIT,
        "@!P0 BRA `(.L_x_4)",
        ".L_x_5:",
        "LDTM.x32 R4, tmem[UR4]",
        "@P0 BRA `(.L_x_1)",
        "FSEL R4, R4, -INF, P1",
        ".L_x_1:",
        "MUFU.EX2 R4, R4",
        "BRA `(.L_x_3)",
        ".L_x_2:",
        "BRA.U UP0, `(.L_x_0)",
        "EXIT",
        ".L_x_3:",
        ARRIVE,
        "BRA `(.L_x_2)",
        ".L_x_4:",
        WAIT,
        "@!P0 BRA `(.L_x_4)",
        "BRA `(.L_x_5)",
    )
    assert loops.softmax_loops(listing) == [{**SYNCS, "LDTM.x32": 1, "BRA": 4, "MUFU.EX2": 1, "BRA.U": 1}]


def test_a_trip_takes_the_branch_that_issues_mmas_and_runs_an_inner_loop_once():
    listing = code(
        ".L_x_0:",
        WAIT,
        "@P1 BRA `(.L_x_2)",
        "UTCHMMA gdesc[UR4]",
        ".L_x_1:",
        "UTCBAR [UR10], URZ",
        "@P1 BRA.U.ANY `(.L_x_1)",
        ".L_x_2:",
        ARRIVE,
        "@P2 BRA `(.L_x_0)",
        "EXIT",
    )
    assert trips(listing) == [{**SYNCS, "UTCHMMA": 1, "UTCBAR": 1, "BRA.U.ANY": 1, "BRA": 2}]


@pytest.mark.parametrize("in_score_function", [0, 16, 64])
def test_a_trip_takes_the_quick_branch_of_a_guessed_maximum(in_score_function):
    exponential = "MUFU.EX2 R0, R0"
    quick = ["@P1 BRA `(.L_x_1)", *[exponential] * 16, ".L_x_1:"]
    careful = ["@P2 BRA `(.L_x_2)", "FMNMX R1, R1, R0", *[exponential] * 18, ".L_x_2:"]
    scores = [exponential] * in_score_function
    listing = code(".L_x_0:", WAIT, *scores, *quick, *careful, ARRIVE, "@P3 BRA `(.L_x_0)", "EXIT")
    assert trips(listing) == [{**SYNCS, "MUFU.EX2": in_score_function + 16, "BRA": 3}]


def test_a_trip_skips_the_exponentials_of_rescaling():
    rescale = ["@P1 BRA `(.L_x_1)", *["MUFU.EX2 R1, R1"] * 2, ".L_x_1:"]
    listing = code(".L_x_0:", WAIT, *rescale, "MUFU.EX2 R0, R0", ARRIVE, "@P2 BRA `(.L_x_0)", "EXIT")
    assert trips(listing) == [{**SYNCS, "MUFU.EX2": 1, "BRA": 2}]


def test_the_loop_over_work_items_is_not_a_key_loop():
    inner = [".L_x_1:", WAIT, "FADD R0, R0, R0", ARRIVE, "@P1 BRA `(.L_x_1)"]
    listing = code(".L_x_0:", WAIT, *inner, "STG.E [R2], R0", ARRIVE, "@P2 BRA `(.L_x_0)", "EXIT")
    assert trips(listing) == [{**SYNCS, "FADD": 1, "BRA": 1}]


def test_only_the_main_function_is_read():
    def function(name, label, exponentials):
        body = [WAIT, *["MUFU.EX2 R0, R0"] * exponentials, ARRIVE]
        return section(name, [f"{label}:", *body, f"@P0 BRA `({label})", "EXIT"])

    listing = function("combine", ".L_x_0", 40) + function("attention", ".L_x_1", 2)
    found = loops.softmax_loops(sass.main_function(listing + function("attention_2", ".L_x_2", 30)))
    assert [sass.count(loop, "MUFU") for loop in found] == [2]


def test_a_prefix_covers_modifiers_but_not_longer_names():
    assert sass.count({"FADD": 1, "FADD.FTZ": 2, "FADD2": 4}, "FADD") == 3


def test_a_cubin_that_cannot_be_read_is_a_clear_error():
    with pytest.raises(attnc.Error, match="nvdisasm cannot read the kernel"):
        sass.disassemble(b"not a cubin")

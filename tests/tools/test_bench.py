"""The benchmark's accounting, on the CPU. Its timing is exercised in tests/gpu."""

import json
from dataclasses import replace

import pytest

import attnc
from attnc.commands.bench.cases import CASES, select
from attnc.commands.bench.results import CaseResult, Outcome, Run
from attnc.commands.bench.tables import markdown
from attnc.commands.cli import main

CEILINGS = {"GEMM": 600.0, "read": 4000.0}


def result(name, flops=10**12, **outcomes):
    return CaseResult(CASES[name], flops, outcomes, CEILINGS)


def test_selects_families_and_names():
    assert select(["v", "P3", "V2", "host"]) == ["V1", "V2", "V3", "V4", "P3", "host"]
    with pytest.raises(attnc.Error, match="P9"):
        select(["P9"])


@pytest.mark.parametrize(("option", "value"), [("--cases", "P9"), ("--peers", "nobody"), ("--rounds", "0")])
def test_command_names_a_bad_option(option, value, capsys):
    assert main(["bench", option, value]) == 2
    assert value in capsys.readouterr().err


def test_goals_are_ratios_of_medians():
    p3 = result("P3", attnc=Outcome([2e-3, 9e-3, 1e-3]), cudnn=Outcome([1.9e-3]))
    assert p3.rate("attnc") == pytest.approx(500)
    assert p3.ratio(p3.case.floor) == pytest.approx(0.95)
    assert p3.met(p3.case.floor) and not p3.met(p3.case.target)


def test_decode_counts_bytes_of_cache():
    d1 = result("D1", attnc=Outcome([2**31 / 3800e9]))
    assert d1.ratio(d1.case.floor) == pytest.approx(0.95)
    assert d1.met(d1.case.target) is None
    fp8 = result("D1-fp8", attnc=Outcome([1e-3]), D1=Outcome([1.9e-3]))
    assert fp8.case.cache_bytes == 2**30
    assert fp8.ratio(fp8.case.target) == pytest.approx(1.9)


def test_table_shows_refusals_and_never_credits_a_wrong_result():
    wrong = result("P1", attnc=Outcome([1e-3], wrong="off by 3"), cudnn=Outcome([2e-3]))
    refused = result("P6", attnc=Outcome(refusal="too deep"), cudnn=Outcome(refusal="no kernel"))
    run = Run("Some GPU.", 3, CEILINGS, [wrong, refused])
    text = markdown(run)
    assert "WRONG" in text and ": met" not in text
    assert "- P6, cuDNN: no kernel" in text and "- P6, attnc: too deep" in text
    assert not run.all_right
    assert [case["floor"]["met"] for case in json.loads(json.dumps(run.to_data()))["cases"]] == [False, False]


def small_workload(name, tokens=1600):
    pytest.importorskip("torch")
    from attnc.commands.bench.workload import Workload

    q_len = 1 if CASES[name].is_decode else tokens
    sizes = {
        "q_len": q_len,
        "kv_lens": (tokens,) * 2,
        "q_heads": 2,
        "kv_heads": 1,
        "depth": 16,
        "v_depth": 16,
    }
    return Workload(replace(CASES[name], **sizes), "cpu")


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("P2", 1600 * 1600),
        ("P3", 1600 * 1601 // 2),
        ("V1", 1024 * 1025 // 2 + 576 * 1024),
        ("V4", 1500 * 1501 // 2 + 100 * 101 // 2),
    ],
)
def test_flops_count_visible_pairs(name, pairs):
    assert small_workload(name).flops == 2 * (2 * pairs) * 2 * (16 + 16)


@pytest.mark.parametrize("name", ["P2", "P3", "D1", "D1-page1"])
def test_check_accepts_pytorch_and_rejects_a_damaged_last_row(name):
    work = small_workload(name)
    from attnc.commands.bench.contenders import fa2_call

    out = fa2_call(work)().clone()
    assert work.problem_with(out) is None
    out[1, -1] += 0.02
    assert "wrong" in work.problem_with(out)


def test_best_peer_is_the_fastest_right_one():
    m4 = result("M4", attnc=Outcome([50e-6]), flashmla=Outcome([40e-6]), flashinfer=Outcome([45e-6]))
    assert m4.ratio(m4.case.floor) == pytest.approx(0.8)
    m4.outcomes["flashmla"].wrong = "off by 3"
    assert m4.ratio(m4.case.floor) == pytest.approx(0.9)
    assert result("M4", attnc=Outcome([50e-6])).met(m4.case.floor) is None


def test_mla_counts_bytes_with_few_heads_and_flops_with_many():
    m1, m2 = (result(name, attnc=Outcome([1e-3])) for name in ("M1", "M2"))
    assert m1.rate("attnc") == pytest.approx(128 * 8192 * 1152 / 1e6)
    assert m2.rate("attnc") == pytest.approx(1000)
    text = markdown(Run("Some GPU.", 3, CEILINGS, [m1, m2]))
    assert "MLA decode (GB/s of cache read)" in text and "MLA decode (TFLOPS)" in text


@pytest.mark.parametrize("name", ["M3", "M1-fp8", "M1-656"])
def test_mla_check_rejects_a_damaged_row(name):
    torch = pytest.importorskip("torch")
    from attnc.commands.bench.latent import LatentWorkload

    work = LatentWorkload(replace(CASES[name], kv_lens=(192,) * 2), "cpu")
    out = torch.tensor(work.expected.out).reshape(2, work.case.q_len, -1, 512).bfloat16()
    assert work.problem_with(out) is None
    out[1, -1, -1] += 0.2
    assert "wrong" in work.problem_with(out) and "wrong" in work.problem_with_peer(out)

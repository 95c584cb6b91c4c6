"""The benchmark's accounting, on the CPU. Its timing is exercised in tests/gpu."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import attnc
from attnc.commands.bench.cases import CASES, select
from attnc.commands.bench.lineup import peers_for
from attnc.commands.bench.measure import measure_case
from attnc.commands.bench.peers import import_peer
from attnc.commands.bench.results import CaseResult, Outcome, Run
from attnc.commands.bench.specs import functions_of
from attnc.commands.bench.stations import compilations
from attnc.commands.bench.tables import markdown
from attnc.commands.cli import main
from attnc.commands.worker import CallFailed

CEILINGS = {"GEMM": 600.0, "read": 4000.0}


def result(name, **outcomes):
    return CaseResult(CASES[name], outcomes)


def test_selects_families_and_names():
    assert select(["v", "P3", "V2", "host"]) == ["V1", "V2", "V3", "V4", "P3", "host"]
    assert sorted(select(["e"])) == [f"E{number}" for number in range(1, 10)]
    with pytest.raises(attnc.Error, match="P99"):
        select(["P99"])


@pytest.mark.parametrize(("option", "value"), [("--cases", "P99"), ("--peers", "nobody"), ("--rounds", "0")])
def test_command_names_a_bad_option(option, value, capsys):
    assert main(["bench", option, value]) == 2
    assert value in capsys.readouterr().err


def test_a_peer_that_is_asked_for_runs_wherever_it_can():
    assert peers_for(CASES["P3"], None) == ["fa3", "fa4", "cudnn"]
    assert peers_for(CASES["P3"], ["flex", "flashmla", "flashinfer"]) == ["flashinfer", "flex"]
    assert peers_for(CASES["E1"], None) == ["fa3", "fa4", "flashinfer"]
    assert peers_for(CASES["M2"], None) == ["fa3", "flashinfer", "flashmla"]
    assert peers_for(CASES["P3"], []) == []
    training = [peers_for(CASES[name], None) for name in ("B3", "B7", "B9", "B3-deterministic")]
    assert training == [["fa4", "cudnn"], ["fa4", "flex"], [], ["fa4"]]


def test_cases_that_share_a_peers_kernel_compile_it_once():
    found = compilations([CASES[name] for name in ("D1", "D2", "E3", "D5")], ["flashinfer", "cudnn"])
    assert [len(found[name]) for name in ("attnc", "flashinfer", "fa4", "flex")] == [4, 2, 0, 0]


def test_a_missing_peer_is_told_from_a_broken_one(tmp_path, monkeypatch):
    (tmp_path / "broken_peer.py").write_text("import its_missing_need")
    monkeypatch.syspath_prepend(tmp_path)
    assert import_peer("absent_peer.part", "json") is json
    with pytest.raises(attnc.Error, match="not installed"):
        import_peer("absent_peer.part")
    with pytest.raises(ModuleNotFoundError, match="its_missing_need"):
        import_peer("broken_peer")


def test_the_ratio_is_of_medians_and_to_the_fastest_right_peer():
    ours = Outcome([50e-6, 900e-6, 10e-6])
    m4 = result("M4", attnc=ours, flashmla=Outcome([40e-6]), flashinfer=Outcome([45e-6]))
    assert (m4.best_peer, m4.ratio()) == ("flashmla", pytest.approx(0.8))
    m4.outcomes["flashmla"].wrong = "off by 3"
    assert (m4.best_peer, m4.ratio()) == ("flashinfer", pytest.approx(0.9))
    assert result("M4", attnc=ours).ratio() is None


@pytest.mark.parametrize(
    ("name", "unit", "work"),
    [
        ("P3", "TFLOPS", 2 * 4 * (8192 * 8193 // 2) * 32 * 256 / 1e12),
        ("B3", "TFLOPS", 3.5 * 2 * 4 * (8192 * 8193 // 2) * 32 * 256 / 1e12),
        ("D1", "GB/s", 2**31 / 1e9),
        ("D1-fp8", "GB/s", 2**30 / 1e9),
        ("E5", "GB/s", 96 * 128 * 8 * 128 * 2 / 1e9),
        ("M1", "GB/s", 128 * 8192 * 1152 / 1e9),
        ("M2", "TFLOPS", 2 * 128 * 8192 * 128 * (576 + 512) / 1e12),
    ],
)
def test_rates(name, unit, work):
    measured = result(name, attnc=Outcome([1e-3]))
    assert (measured.unit, measured.rate("attnc")) == (unit, pytest.approx(work * 1e3))


def small(name):
    case = CASES[name]
    kv_lens = (1600,) * 2 if case.has_equal_lengths else (333, 1600)
    q_lens = kv_lens if case.is_prefill else (min(case.q_lens[0], 100), case.q_lens[-1])
    sizes = {} if case.cache else {"kv_heads": 1, "depth": 16, "v_depth": 16}
    return replace(case, q_lens=q_lens, kv_lens=kv_lens, q_heads=2, **sizes)


@pytest.mark.parametrize("name", ["P3", "V1", "V4", "E1", "E5"])
def test_flops_count_the_pairs_that_the_mask_keeps(name):
    case = small(name)
    mask, _ = functions_of(case, np.asarray)
    pairs = sum(
        mask(0, 0, np.arange(keys - queries, keys)[:, None], np.arange(keys)).sum()
        for queries, keys in zip(case.q_lens, case.kv_lens)
    )
    assert case.flops == 2 * pairs * 2 * (16 + 16)


def test_tables_show_refusals_and_never_credit_a_wrong_result():
    wrong = result("P1", attnc=Outcome([1e-3], wrong="off by 3"), cudnn=Outcome([2e-3]))
    refused = result("P6", attnc=Outcome(refusal="too deep"), flex=Outcome(refusal="no kernel"))
    run = Run("Some GPU.", 3, CEILINGS, [wrong, refused])
    text = markdown(run)
    assert "WRONG" in text and "2.00" not in text
    assert "- Flex on P6: no kernel" in text and "- attnc on P6: too deep" in text
    assert not run.all_right
    assert [case["ratio"] for case in json.loads(json.dumps(run.to_data()))["cases"]] == [None, None]


def test_the_summary_has_the_worst_ratio_even_if_it_is_no_headline():
    times = {"P3": 1.2e-3, "D2": 1e-3, "E4": 0.9e-3, "E6": 0.8e-3}
    cases = [result(name, attnc=Outcome([1e-3]), cudnn=Outcome([each])) for name, each in times.items()]
    _, summary, behind, *_ = markdown(Run("Some GPU.", 4, CEILINGS, cases)).split("\n## ")

    def ratios(section):
        return [line.split("|")[-2].strip() for line in section.splitlines() if "cuDNN" in line]

    assert ratios(summary) == ["1.20", "0.80"] and ratios(behind) == ["0.80", "0.90"]
    assert "ahead of the best peer on 1, within 3% on 1, and behind on 2" in summary


class FakeStation:
    """Like a worker, it loses what it captured when a call fails."""

    def __init__(self, seconds, fails=None):
        self.seconds, self.fails, self.entered, self.turns = seconds, fails, set(), []

    def call(self, method, name, *rest, seconds):
        if (method, name) == self.fails:
            self.entered.clear()
            raise CallFailed("its process\ndied")
        if method == "enter":
            self.entered.add(name)
            return Outcome() if self.seconds[name] else Outcome(refusal="no kernel")
        if method == "turn":
            assert name in self.entered
            self.turns.append(name)
            return self.seconds[name], None


def test_turns_alternate_and_a_beaten_peer_takes_only_one():
    station = FakeStation({"attnc": 2.0, "fa3": 1.0, "fa4": 1.1, "cudnn": 1.2, "flex": None})
    measured = measure_case(station, CASES["P3"], dict.fromkeys(station.seconds), rounds=3)
    assert station.turns == ["attnc", "fa3", "fa4", "cudnn", "fa4", "fa3", "attnc", "attnc", "fa3", "fa4"]
    assert measured.ratio() == 0.5 and measured.outcomes["flex"].refusal == "no kernel"


@pytest.mark.parametrize("method", ["enter", "turn"])
def test_a_peer_that_crashes_is_reported_and_the_others_are_timed(method):
    station = FakeStation({"attnc": 1.0, "fa3": 1.0, "fa4": 1.1}, fails=(method, "fa3"))
    outcomes = measure_case(station, CASES["P3"], dict.fromkeys(station.seconds), rounds=2).outcomes
    assert outcomes["fa3"] == Outcome(refusal="its process died")
    assert (outcomes["attnc"].rounds, outcomes["fa4"].rounds) == ([1.0] * 2, [1.1] * 2)


def workload(name):
    pytest.importorskip("torch")
    from attnc.commands.bench.workload import Workload

    return Workload(small(name), "cpu")


def assert_accepted_until_damaged(work, out):
    assert work.problem_with(out) is None
    out[(-1,) * (out.ndim - 1)] += 0.5 if work.case.spread != "normal" else 0.05
    assert "wrong" in work.problem_with(out) and "wrong" in work.problem_with(out, is_peer=True)


@pytest.mark.parametrize("name", ["P2", "P8", "P9", "P3-paged", "P3-ragged", "D1", "D1-page1"])
def test_check_accepts_pytorch_and_rejects_a_damaged_last_row(name):
    work = workload(name)
    from attnc.commands.bench.peers.pytorch import fa2_call

    assert_accepted_until_damaged(work, fa2_call(work)().clone())


@pytest.mark.parametrize("name", ["M1-fp8", "M1-656"])
def test_mla_check_rejects_a_damaged_row(name):
    work = workload(name)
    out = work.put(work.expected().out).bfloat16()
    assert_accepted_until_damaged(work, out)


@pytest.mark.parametrize("contender", ["fa2", pytest.param("attnc", marks=pytest.mark.slow)])
def test_training_check_rejects_a_damaged_gradient(contender):
    pytest.importorskip("torch")
    from attnc.commands.bench.peers.pytorch import fa2_call
    from attnc.commands.bench.training import Training

    work = Training(replace(small("B3"), q_lens=(96,) * 2, kv_lens=(96,) * 2, depth=64, v_depth=64), "cpu")
    out = work.with_backward(fa2_call(work) if contender == "fa2" else work.our_forward("sm_90a"))()
    assert work.problem_with(out) is None
    work.gradients["k"][-1, 70] *= 1.2
    assert "d_k is wrong" in work.problem_with(out)


def plain_flash_attention(torch):
    """FlashAttention's two calls, as its documentation defines them."""

    def attend(q, k, v, *, softmax_scale, causal, num_splits, window_size=(-1, -1), softcap=0, qv=None):
        scores = q.transpose(0, 1).double() @ k.permute(1, 2, 0).double()
        if qv is not None:
            scores += qv.transpose(0, 1).double() @ v.permute(1, 2, 0).double()
        scores *= softmax_scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        hidden = (behind < 0) & causal | (behind > window_size[0]) & (window_size[0] >= 0)
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        return (weights @ v.transpose(0, 1).double()).transpose(0, 1).to(q.dtype)

    def each(sequences, qvs, options):
        return [attend(*arrays, qv=qvs and qvs[b], **options) for b, arrays in enumerate(sequences)]

    def dense(q, k, v, qv=None, **options):
        return torch.stack(each(zip(q, k, v), None if qv is None else list(qv), options))

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, qv=None, **options):
        q_lens, kv_lens = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
        assert (max_seqlen_q, max_seqlen_k, cu_seqlens_k.dtype) == (max(q_lens), max(kv_lens), torch.int32)
        sequences = zip(q.split(q_lens), k.split(kv_lens), v.split(kv_lens))
        return torch.cat(each(sequences, None if qv is None else qv.split(q_lens), options))

    return SimpleNamespace(flash_attn_func=dense, flash_attn_varlen_func=varlen)


@pytest.mark.parametrize("name", ["V1", "V2", "V4", "D4", "E1", "E3", "E5", "E7", "M3", "O6"])
def test_flash_attention_is_given_the_same_problem(name, monkeypatch):
    work = workload(name)
    from attnc.commands.bench.peers.flash_attention import fa3_call

    monkeypatch.setitem(sys.modules, "flash_attn_interface", plain_flash_attention(sys.modules["torch"]))
    assert_accepted_until_damaged(work, fa3_call(work)())

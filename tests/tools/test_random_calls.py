"""The random tester: that it reaches the whole API, that it finds faults, and a sample of its calls."""

import inspect
import os
from dataclasses import fields

import numpy as np
import pytest

import attnc
from attnc.commands.cli import main
from attnc.commands.selftest.random_calls import call as calls
from attnc.commands.selftest.random_calls import run
from attnc.commands.selftest.random_calls.options import OPTIONS, Draw, Option, Seed
from attnc.commands.selftest.random_calls.sites import Gpu, Simulator

from ..support.inputs import SERVED

FIRST = 1000 * int(os.environ.get("ATTNC_TEST_SEED", "0"))
# Compiling takes most of the time, so the sample keeps to kernels that other tests compile.
KNOWN = {"score": None, "on_sm_80": False, "ragged": False, "batch_invariant": False, "out_dtype": None}
KNOWN |= {"kv_format": None, "fp8_mma": False, "block_size": None, "indices": None}
KNOWN |= {"positive_scale": True, "queries": "one", "splitting": "always", "compiled": False, "large": False}
DECODE = KNOWN | SERVED | {"cache": None, "dtype": "bf16", "kv_dtype": "bf16", "v_depth": 128}
LATENT = KNOWN | {"cache": "bf16", "heads": 16, "page_size": 64, "mask": "causal", "sinks": True}
LATENT |= {"depth": 576}
PLAIN = DECODE | {"lengths": ([1, 1], [70, 9]), "spread": "normal", "num_splits": 2, "return_lse": True}
PLAIN |= dict.fromkeys(("return_partials", "out", "repeated", "other_sinks", "q_offset", "kv_offset"))
PLAIN |= {"kept_map": False}


TRAINING = KNOWN | {"cache": None, "dtype": "bf16", "kv_dtype": "bf16", "page_size": None, "block_size": None}
TRAINING |= {"heads": 2, "kv_heads": 1, "depth": 64, "v_depth": 64, "mask": "causal", "sinks": False}
TRAINING |= {"queries": "many", "splitting": "never", "ragged_keys": False, "program": None, "dropout": False}
TRAINING |= {"backward": True, "deterministic": False, "unwanted": None, "d_out": "fused"}


def problems_of(seed, site=None, kernels=None, **fixed):
    kernels = {} if kernels is None else kernels
    return calls.Call(Draw(seed, **fixed), site or Simulator("sm_90a"), kernels).check()


def site_of(backend):
    return Gpu(0) if backend.on_gpu else Simulator(backend.target)


@pytest.mark.sample(1)
@pytest.mark.parametrize("fixed", [DECODE, LATENT], ids=["decode", "mla"])
def test_calls_of_known_kernels(backend, fixed):
    for call in range(3):
        seed = Seed(FIRST + (backend.target == "sm_90a"), call)
        assert not problems_of(seed, site_of(backend), **fixed), seed


@pytest.mark.either_target
def test_gradients_are_checked(backend, monkeypatch):
    fixed = TRAINING | {"lengths": ([70], [90]), "spread": "normal"}
    assert not problems_of(Seed(FIRST, 0), site_of(backend), **fixed)
    backward = calls.attention_backward
    monkeypatch.setattr(
        calls, "attention_backward", lambda **given: (found := backward(**given))._replace(k=found.v)
    )
    assert "d_k is wrong" in str(problems_of(Seed(FIRST, 0), site_of(backend), **fixed))


@pytest.mark.sample(0, divided=True)
@pytest.mark.parametrize("spec", range(12))
def test_calls_of_any_spec(backend, spec):
    kernels = {}
    for seed in run.calls_of(FIRST + spec, None if backend.on_gpu else backend.target)[:5]:
        assert not problems_of(seed, site_of(backend), kernels), seed


def test_every_argument_and_field_is_drawn(monkeypatch):
    given = set()

    def record(**arguments):
        given.update(arguments)
        return None, None, None

    monkeypatch.setattr(calls.Call, "workspace_bytes", lambda call: 16)
    monkeypatch.setattr(calls, "attention", record)
    monkeypatch.setattr(calls, "mla_decode", record)
    monkeypatch.setattr(calls, "compile", lambda spec, target, schedule: record)
    rare = {"cache": "fp8_block64", "indices": "slots", "extra_page_size": 2, "index_lens": True}
    for spec in range(80):
        call = calls.Call(Draw(Seed(spec, 0), large=False, **({} if spec else rare)), Simulator("sm_90a"), {})
        call.apply_options()
        call.run(call.arguments)
    assert given == {
        name for f in (attnc.attention, attnc.mla_decode) for name in inspect.signature(f).parameters
    }
    for kind, undrawn in (
        (attnc.Attention, {"full_blocks"}),
        (attnc.MLADecode, set()),
    ):
        assert {field.name for field in fields(kind)} - call._fields_of(kind).keys() == undrawn


def test_a_seed_keeps_its_values_when_an_option_is_added(monkeypatch):
    before = Draw(Seed(7, 3)).values(compiled=False)
    monkeypatch.setitem(OPTIONS, "new", Option(lambda draw, random: random.random(), is_compiled=False))
    draw = Draw(Seed.parse("7.3"))
    assert {"new": draw.new} | before == draw.values(compiled=False)
    assert draw.values(compiled=True) == Draw(Seed(7, 4)).values(compiled=True)
    assert before != Draw(Seed(7, 4)).values(compiled=False)


def unscaled_partials(out, lse, partials):
    partials.out[...] *= 1.1


def late_sequence(out, lse):
    out[1] = out[0]


def small_lse_error(out, lse):
    lse[0, 3] += 0.02


def overrun(out, lse):
    np.lib.stride_tricks.as_strided(out, (3, *out.shape[1:]))[2, 0, 0, 0] = 0


@pytest.mark.parametrize(
    ("spoil", "fixed", "words"),
    [
        (unscaled_partials, {"return_partials": "stacked"}, "after a merge of the partials, out is wrong"),
        (late_sequence, {}, "out is wrong"),
        (small_lse_error, {}, "lse is wrong in 1 of"),
        (overrun, {"out": "contiguous"}, "wrote outside `out`"),
    ],
)
def test_a_planted_fault_is_found(spoil, fixed, words, monkeypatch):
    def faulty(**arguments):
        results = attnc.attention(**arguments)
        spoil(*results)
        return results

    monkeypatch.setattr(calls, "attention", faulty)
    (problem,) = problems_of(Seed(0, 0), **PLAIN | fixed)
    assert words in problem


def test_a_failure_prints_the_command_that_replays_it(monkeypatch, capsys):
    class Faulty:
        def __init__(self, *arguments, **options):
            self.start = self.close = lambda: None

        def call(self, method, seed, seconds):
            raise run.CallFailed("its process died")

    monkeypatch.setattr(run, "Worker", Faulty)
    assert (
        main(["selftest", "--random", "0.0005", "--seed", "41", "--jobs", "1", "--simulate", "sm_90a"]) == 1
    )
    _, failure, reason, *_ = capsys.readouterr().out.splitlines()
    assert reason.strip() == "its process died"

    replayed = []
    monkeypatch.setattr(run.Tester, "check", lambda self, seed: replayed.append(seed) or run.Finding([]))
    assert main(failure.removeprefix("FAIL  attnc").split()) == 0
    assert replayed == run.calls_of(41, "sm_90a")[:1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--random 0", "--random is 0"),
        ("--random nan", "--random is nan"),
        ("--random 1 --jobs 0", "--jobs is 0"),
        ("--replay 1.x", "'1.x'"),
        ("--replay 1.2 --simulate sm_1", "sm_1"),
        ("--seed 4", "add --random"),
    ],
)
def test_command_names_a_bad_option(options, words, capsys):
    assert main(["selftest", *options.split()]) == 2
    assert words in capsys.readouterr().err

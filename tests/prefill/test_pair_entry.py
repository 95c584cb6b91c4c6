"""Which calls take the entry in pairs, and that its default schedule is right."""

import pytest

import attnc
from attnc import masks, scores
from attnc._kernel import uncompiled
from attnc.commands.explain import sass
from attnc.commands.verify.programs import PROGRAMS
from attnc.kernels.schedules.pairs import pairs_from
from attnc.runtime.choice import Situation
from attnc.tunings import store

from ..compiler.wgmma_operands import overwritten_in_flight
from ..support.defaults import replace_defaults
from ..support.inputs import sequences

on_hopper = pytest.mark.parametrize(
    "backend", ["sm_90a", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


def spec_of(**fields):
    return attnc.Attention(**{"q_heads": 32, "kv_heads": 8, "head_dim": 128, "mask": masks.causal()} | fields)


def entries_of(target="sm_90a", **fields):
    return uncompiled(spec_of(**fields), target)._entries


def chosen(entries, batch, tokens, **changes):
    return entries.choose(Situation(batch, tokens, batch * tokens, tokens, 132)._replace(**changes)).name


@pytest.mark.parametrize(
    ("fields", "least"),
    [({}, 4096), ({"page_size": 16}, 4096), ({"kv_heads": 32}, 8192), ({"kv_heads": 32, "mask": None}, 4096)],
    ids=str,
)
def test_it_takes_long_sequences(fields, least):
    entries = entries_of(**fields)
    assert [chosen(entries, 4, tokens) for tokens in (least - 1, least)] == ["long", "long+pairs"]
    assert entries.main.name == "long" and "long+pairs" in entries


@pytest.mark.parametrize(
    "changes", [{"num_splits": 2}, {"scale": -1.0}, {"sm_count": 14}, {"max_kv_len": 77}], ids=str
)
def test_other_calls_keep_their_entries(changes):
    assert "pairs" not in chosen(entries_of(), 4, 8192, **changes)


def test_the_items_must_fill_the_gpu_several_times():
    entries = entries_of(q_heads=8, kv_heads=2)
    assert [chosen(entries, batch, 8192) for batch in (1, 2)] == ["long", "long+pairs"]


@pytest.mark.parametrize(
    "fields",
    [
        {"batch_invariant": True},
        {"ragged": True, "page_size": 16},
        {"page_size": 1},
        {"head_dim": 64},
        {"head_dim": 512},
        {"dtype": "f32"},
        {"kv_dtype": "e4m3"},
        {"dtype": "e4m3", "fp8_mma": True},
        {"mask": masks.sliding_window(1024)},
        {"score": scores.softcap(30.0)},
        {"target": "sm_100a"},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_other_kernels_have_no_such_entry(fields):
    assert not any("pairs" in name for name in entries_of(**fields))


def test_latent_attention_has_no_such_entry():
    spec = attnc.MLADecode(heads=16, head_dim=192, v_head_dim=128)
    assert not any("pairs" in name for name in uncompiled(spec, "sm_90a").entries)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [{}, {"page_size": 16}, {"ragged": True}, {"head_dim": 256}, {"head_dim": 192, "v_head_dim": 128}],
    ids=str,
)
def test_its_machine_code(fields):
    entries = entries_of(**fields)
    entry = entries.compiled(entries.main._replace(in_pairs=True))
    assert (entry.report.schedule.ctas, entry.report.spill_bytes, entry.report.warnings) == (2, 0, ())
    assert not overwritten_in_flight(sass.code_of(entry.cubin))


@pytest.fixture
def paired(monkeypatch):
    """Give every long call the schedule in pairs, if its kernel has one. Collects the schedules so given."""
    schedules, default_for = [], store.default_for

    def in_pairs(problem, target, name):
        if not (name.startswith("long") and pairs_from(problem, target)):
            return default_for(problem, target, name)
        schedules.append(default_for(problem, target, "long+pairs"))
        return schedules[-1]

    replace_defaults(monkeypatch, in_pairs)
    return schedules


SHAPES = {"heads": 4, "kv_heads": 2, "depth": 128, "mask": "causal"}
CALLS = {
    "sinks, sharp": {"sinks": True, "spread": "sharp"},
    "no mask, a group of 1": {"mask": None, "kv_heads": 4, "dtype": "f16"},
    "ragged, a group of 3": {"ragged": True, "heads": 3, "kv_heads": 1},
    "pages of 16, depth 256": {"page_size": 16, "depth": 256},
    "pages of 24, ALiBi": {"page_size": 24, "score": "alibi"},
    "depth 192, drifting": {"depth": 192, "v_depth": 128, "spread": "drifting"},
    "depth 72": {"depth": 72, "heads": 12},
}


def batch(**fields):
    return sequences([270, 0, 70], [270, 5, 400], **SHAPES | fields) | {"num_splits": 1}


@pytest.mark.slow
@on_hopper
@pytest.mark.parametrize("name", CALLS)
def test_the_default_is_right(backend, paired, name):
    backend.check(batch(**CALLS[name]))
    assert {schedule.ctas for schedule in paired} == {2}


@pytest.mark.slow
@on_hopper
def test_gradients_after_it(backend, paired):
    backend.check_gradients(batch())
    assert paired


@pytest.mark.slow
@on_hopper
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_get_an_entry_that_works(backend, paired, name):
    backend.check_program(batch(program=name, sinks=name != "linear"))
    assert paired or name not in ("gated", "rotated")


@pytest.mark.gpu
@pytest.mark.parametrize("fields", [{}, {"ragged": True}, {"page_size": 16}], ids=str)
def test_a_long_call(gpu, paired, fields):
    arguments = sequences([4200, 4099], [4200, 5000], **SHAPES | fields | {"heads": 12})
    gpu.check(arguments | {"num_splits": 1}, rows=range(0, 4099, 97))
    assert paired

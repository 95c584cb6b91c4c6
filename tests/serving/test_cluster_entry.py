"""Which calls take the entry in clusters, and that its default schedule is right."""

import pytest

import attnc
from attnc import masks
from attnc._kernel import uncompiled
from attnc.commands.verify.programs import PROGRAMS
from attnc.runtime.choice import Situation
from attnc.tunings import store

from ..support.backends import Simulator
from ..support.inputs import SERVED, decode, sequences


def entries_of(target="sm_90a", schedule=None, **fields):
    spec = attnc.Attention(**{"q_heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 16} | fields)
    return uncompiled(spec, target, schedule)._entries


def chosen(entries, batch, keys, q_len=1, **changes):
    return entries.choose(Situation(batch, q_len, batch * q_len, keys, 132)._replace(**changes)).name


@pytest.mark.parametrize(
    ("batch", "most_keys"), [(1, 16384), (2, 8192), (3, 4096), (8, 2048), (9, 1024), (1000, 1024)]
)
def test_it_takes_calls_whose_longest_sequence_is_soon_done(batch, most_keys):
    entries = entries_of()
    assert chosen(entries, batch, 1) == chosen(entries, batch, most_keys) == "short+clusters"
    assert chosen(entries, batch, most_keys + 1) == "short+split"


def test_few_clusters_take_fewer_keys():
    entries = entries_of(q_heads=8, kv_heads=1)
    assert [chosen(entries, 1, keys) for keys in (4096, 4097)] == ["short+clusters", "short+split"]


@pytest.mark.parametrize(
    "changes", [{"q_len": 5}, {"num_splits": 2}, {"scale": -1.0}, {"sm_count": 14}], ids=str
)
def test_other_calls_keep_their_entries(changes):
    assert chosen(entries_of(), 1, 2048, q_len=4) == "short+clusters"
    assert "clusters" not in chosen(entries_of(), 1, 2048, **changes)


@pytest.mark.parametrize(
    "fields",
    [{"batch_invariant": True}, {"page_size": 1}, {"head_dim": 512}, {"dtype": "f32"}, {"target": "sm_120a"}],
    ids=str,
)
def test_other_kernels_have_no_such_entry(fields):
    assert not any("clusters" in name for name in entries_of(**fields))


@pytest.mark.parametrize(
    ("batch", "q_len", "keys", "name"),
    [
        (1, 512, 512, "long+clusters"),
        (1, 512, 513, "long"),
        (2, 512, 512, "long"),
        (1, 256, 4095, "long+clusters"),
        (1, 256, 4096, "long+split"),
        (1, 16, 512, "short+split"),
    ],
)
def test_it_takes_prefills_whose_items_all_run_at_once(batch, q_len, keys, name):
    assert chosen(entries_of(), batch, keys, q_len) == name
    assert "long+clusters" not in entries_of(ragged=True)


@pytest.mark.parametrize(
    ("mask", "is_short"),
    [
        (masks.sliding_window(1024), True),
        (masks.sliding_window(1025), False),
        (lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx) & (q_idx - kv_idx < 128), True),
        (lambda b, h, q_idx, kv_idx: kv_idx + 128 > q_idx, True),
        (lambda b, h, q_idx, kv_idx: (q_idx - kv_idx < 128) | (kv_idx % 2 == 0), False),
        (lambda b, h, q_idx, kv_idx: kv_idx - q_idx < 128, False),
        (masks.causal(), False),
    ],
)
def test_a_window_counts_in_place_of_the_length(mask, is_short):
    entries = entries_of(mask=mask, max_q_len=1)
    assert (chosen(entries, 96, 100_000) == "short+clusters") == is_short
    assert not entries.main.in_clusters


CALLS = {
    "decode": lambda: decode([600]),
    "ragged drafts": lambda: sequences([3, 0, 1], [300, 5, 0], **SERVED, ragged=True),
    "window, depth 64": lambda: decode([700, 40], depth=64, heads=16, mask="window"),
    "prefill, split": lambda: sequences(
        [40], [600], **SERVED | {"heads": 2, "kv_heads": 1, "mask": "window"}
    ),
    "prefill, ALiBi": lambda: sequences(
        [130, 9], [130, 70], heads=2, depth=128, mask="causal", score="alibi"
    ),
    "FP8 cache": lambda: decode([300], fp8_scales="head"),
}


@pytest.mark.parametrize("backend", ["sm_90a", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "decode")) for name in CALLS]
)
def test_the_default_is_right(backend, name, monkeypatch):
    names, default_for = [], store.default_for
    monkeypatch.setattr(store, "default_for", lambda *inputs: names.append(inputs[2]) or default_for(*inputs))
    if isinstance(backend, Simulator):
        backend.sm_count = 16
    backend.check(CALLS[name]())
    assert backend.on_gpu or names == ["long+clusters" if "prefill" in name else "short+clusters"]


@pytest.mark.slow
@pytest.mark.parametrize("q_len", [1, 70])
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_get_an_entry_that_works(name, q_len):
    backend = Simulator("sm_90a")
    backend.sm_count = 16
    fields = {"heads": 2, "kv_heads": 1, "depth": 128, "sinks": name != "linear", "mask": "causal"}
    backend.check_program(sequences([q_len], [260], **fields, program=name))

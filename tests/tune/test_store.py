"""Which calls find a stored schedule, and that no file in the store can break one."""

import itertools
import json
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

import attnc
from attnc._entries import Entries
from attnc._spec import trace_spec
from attnc.compiler import cache
from attnc.compiler.targets import TARGETS
from attnc.kernels.schedules.entries import Variant
from attnc.lang import tanh
from attnc.tunings import identity, record, store
from attnc.tunings.record import Record

from .jobs import job

pytestmark = pytest.mark.filterwarnings("error::attnc.tunings.store.TuningWarning")
FORMAT_1 = Path(__file__).with_name("format_1")
HOPPER = TARGETS["sm_90a"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNC_TUNING_DIR", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture(scope="module")
def causal():
    return job("causal")


def stored(folder, tuned, day=1, **fields):
    schedule = tuned.default.replace(**fields) if fields else None
    key, samples = (
        identity.key_of(*tuned.identity),
        identity.samples_of(tuned.problem),
    )
    date = datetime(2030, 1, day, tzinfo=UTC)
    return store.add(folder, Record(key, samples, schedule, tuned.default, date, {}), "a/name")


def find(tuned):
    return store.find(tuned.problem, tuned.target, tuned.entry)


def problem_of(spec):
    entries = Entries(spec, trace_spec(spec), HOPPER, job("causal").default)
    return entries.inputs(entries.main)[0]


def test_the_suite_does_not_read_the_users_store():
    assert store.store_folder() is None


def test_the_default_folder_is_with_user_data(monkeypatch):
    monkeypatch.delenv("ATTNC_TUNING_DIR")
    monkeypatch.setenv("XDG_DATA_HOME", "/data")
    assert store.store_folder() == Path("/data/attnc/tuning")


def test_an_empty_store_loads_nothing(folder):
    code = "import sys; from attnc.tunings import store; store.find(None, None, 'long'); print(*sys.modules)"
    run = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=True)
    assert not {"numpy", "mlir", "attnc.tunings.record"} & set(run.stdout.split())
    assert not folder.exists()


def test_the_latest_record_counts_and_none_is_lost(folder, causal):
    stored(folder, causal, day=2, key_rows=64)
    stored(folder, causal, day=1, key_rows=32)
    assert find(causal) == causal.default.replace(key_rows=64)
    last = stored(folder, causal, day=3)  # the default won
    assert find(causal) is None
    last.unlink()
    assert find(causal).key_rows == 64


def test_pairs_take_the_unpaired_winner_until_they_are_tuned(folder, monkeypatch):
    monkeypatch.setattr(cache, "load_or_compile", lambda *inputs: None)
    short, long = (job("deep", batch=8, kv_lens=(keys,)) for keys in (1024, 8192))
    assert (short.entry, long.entry, long.default.ctas) == ("long", "long+pairs", 2)
    stored(folder, short, key_rows=64)
    assert find(long) == short.default.replace(key_rows=64)
    stored(folder, long)  # the default won
    assert find(long) is None and find(short).key_rows == 64


def test_a_backward_launch_is_found_by_what_it_writes(folder, causal, monkeypatch):
    def schedules(*wanted):
        entries = Entries(second.spec, second.trace, HOPPER, None).backward(frozenset(wanted))
        return [stage.schedule for stage in entries.chain(second.flags).passes.values()]

    def refuse(chain, target):
        raise attnc.Error("it does not fit")

    first, second = job("causal", backward=True).each()
    stored(folder, second, tile_order="by_head")
    monkeypatch.setattr(cache, "load_or_compile_chain", lambda chain, target: None)
    winner = second.default.replace(tile_order="by_head")
    assert schedules("q", "k", "v") == [first.default, winner] and schedules("k", "v") == [winner]
    assert [each.tile_order for each in schedules("v")] == ["heavy_first"] and find(causal) is None
    monkeypatch.setattr(cache, "load_or_compile_chain", refuse)
    with pytest.warns(store.TuningWarning, match="cannot be compiled, so the default is used"):
        assert schedules("k", "v") == [second.default]


@pytest.mark.parametrize(
    "change",
    [
        {"q_heads": 8},
        {"head_dim": 128},
        {"v_head_dim": 32},
        {"dtype": "f16"},
        {"kv_dtype": "e4m3"},
        {"out_dtype": "f32"},
        {"page_size": 16},
        {"ragged": True},
        {"sinks": True},
        {"batch_invariant": True},
        {"mask": None},
        {"mask": lambda b, h, q, k: k < q},
        {"mask": attnc.masks.sliding_window(32768)},
        {"mask": attnc.masks.prefix_lm(100)},
        {"mask": attnc.masks.all_of(attnc.masks.causal(), attnc.masks.document(np.zeros(4, np.int32)))},
        {"score": attnc.scores.softcap(50)},
        {"score": attnc.scores.alibi(np.ones(4, np.float32))},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_attention_does_not_find_it(folder, causal, change):
    stored(folder, causal, key_rows=64)
    assert store.find(problem_of(replace(causal.spec, **change)), HOPPER, "long") is None


def test_another_target_or_entry_does_not_find_it(folder, causal):
    stored(folder, causal, key_rows=64)
    assert store.find(causal.problem, TARGETS["sm_100a"], "long") is None
    assert store.find(causal.problem, HOPPER, "long+split") is None


def test_the_same_mathematics_in_another_graph_is_the_same_attention():
    first = attnc.Attention(mask=attnc.masks.sliding_window(1024), score=attnc.scores.softcap(50))
    second = attnc.Attention(
        mask=lambda b, h, q, k: ~((k > q) | (k + 1025 <= q)), score=lambda s, *at: tanh(s * 0.01 * 2) / 0.02
    )
    narrower = replace(first, mask=attnc.masks.sliding_window(512))
    samples = [identity.samples_of(problem_of(spec)) for spec in (first, second, narrower)]
    assert identity.agree(samples[0], samples[1]) and not identity.agree(samples[0], samples[2])


def edited(**changes):
    return lambda text: json.dumps(json.loads(text) | changes)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: "[1, 2]", "did not write it"),
        (lambda text: text + " " * 2**20, "did not write it"),
        (lambda text: text.replace('"key_rows": 64', '"key_rows": 63'), "key_rows is 63"),
        (lambda text: text.replace('"key_rows"', '"keys"'), "damaged"),
        (edited(format=record.FORMAT + 1), "upgrade attnc"),
        (edited(format="one"), "damaged"),
        (edited(format=0), "damaged"),
        (edited(date="2030-01-01"), "time zone"),
        (edited(samples=["x"]), "damaged"),
        (edited(schedule=7), "damaged"),
    ],
)
def test_a_damaged_file_is_named_skipped_and_kept(folder, causal, damage, words):
    stored(folder, causal, day=1, key_rows=64)
    path = stored(folder, causal, day=2, key_rows=64, take_turns=False)
    path.write_text(text := damage(path.read_text()))
    with pytest.warns(store.TuningWarning, match=f"{path.name} is skipped: .*{words}"):
        assert find(causal) == causal.default.replace(key_rows=64)
    assert path.read_text() == text


def test_a_schedule_that_no_longer_compiles_leaves_the_default(folder, causal):
    path = stored(folder, causal, key_rows=256)
    with pytest.warns(store.TuningWarning, match=f"(?s){path.name} cannot be compiled.*registers"):
        assert find(causal) is None
    assert path.exists()


def test_a_schedule_that_beat_an_older_default_is_used_with_a_warning(folder, causal):
    path = stored(folder, causal, key_rows=64)
    data = json.loads(path.read_text())
    data["default"]["tile_order"] = "by_head"
    path.write_text(json.dumps(data))
    with pytest.warns(store.TuningWarning, match="the default has changed"):
        assert find(causal).key_rows == 64


def test_a_store_that_is_a_file_is_a_warning_to_calls_and_an_error_to_the_tuner(folder, causal):
    folder.write_text("notes")
    with pytest.warns(store.TuningWarning, match="cannot be listed"):
        assert find(causal) is None
    with pytest.raises(attnc.Error, match="cannot write"):
        store.check_writable(folder)
    assert folder.read_text() == "notes"


def test_upgrades_run_in_order(folder, causal, monkeypatch):
    path = stored(folder, causal, key_rows=64)
    path.write_text(path.read_text().replace('"key_rows"', '"oldest"'))

    def renaming(old, new):
        return lambda data: json.loads(json.dumps(data).replace(f'"{old}"', f'"{new}"'))

    now = record.FORMAT
    monkeypatch.setattr(record, "FORMAT", now + 2)
    monkeypatch.setattr(
        record, "UPGRADES", {now: renaming("oldest", "old"), now + 1: renaming("old", "key_rows")}
    )
    assert find(causal) == causal.default.replace(key_rows=64)


# Never edit or regenerate these files. If a test of them fails, users' stores would too: add an upgrade.
OLD_FILES = {
    "causal": ("sm_90a", {"key_rows": 64, "take_turns": False}),
    "documents": ("sm_100a", {"row_tiles": 2, "polynomial_share": 0.25}),
    "decode": ("sm_90a", {"split_keys": True, "split_tiles": 2}),
    "latent_656": ("sm_100a", {"load_columns": 256, "tile_order": "by_head"}),
    "no_softmax": ("sm_80", {"mma": "mma_sync", "work_queue": "static"}),
}


def old_record(name):
    tuned = job(name, kv_lens=(1024,), target=OLD_FILES[name][0])
    path, found = store.latest(store.read_all(FORMAT_1), tuned.problem, tuned.target, tuned.entry)
    assert path.name == f"{name}.json"
    return tuned, found


@pytest.mark.parametrize("name", OLD_FILES)
def test_format_1_opens_whole_and_is_found(name):
    _, found = old_record(name)
    fields = OLD_FILES[name][1]
    assert {field: getattr(found.schedule, field) for field in fields} == fields
    assert Record.from_text(found.to_text()) == found


@pytest.mark.parametrize(
    "name", ["causal", *(pytest.param(n, marks=pytest.mark.slow) for n in [*OLD_FILES][1:])]
)
def test_format_1_still_compiles(name):
    tuned, found = old_record(name)
    assert cache.load_or_compile(tuned.problem, tuned.target, found.schedule).cubin


def test_an_entrys_name_holds_all_its_flags():
    variants = [Variant(*flags) for flags in itertools.product((False, True), repeat=len(Variant._fields))]
    assert [Variant.named(variant.name) for variant in variants] == variants

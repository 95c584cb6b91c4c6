"""The classes that are drawn, against the mask itself and against the tiles that the kernel loads."""

import numpy as np
import pytest

import attnc
from attnc import masks
from attnc.commands.explain import tiles
from attnc.commands.explain.tables import Tables
from attnc.commands.explain.tiles import EMPTY, FULL, PARTIAL
from attnc.runtime.simulation import simulating

from ..compiler.baselines import BLACKWELL, GENERIC, compile_with
from ..compiler.test_tile_classes import draw_mask
from ..support.inputs import dense
from .entries import inputs_of

Q_LEN, KV_LEN = 200, 290
IDS = np.repeat(np.arange(4, dtype=np.int32), [70, 90, 20, 110])
SHUFFLED = np.random.default_rng(0).permutation(KV_LEN).astype(np.int32)
REACHES = np.array([40, 120], np.float32)


@pytest.fixture
def uncompiled(monkeypatch):
    """Classing needs only the first passes."""
    monkeypatch.setattr("attnc.compiler.cache.load_or_compile", lambda *inputs: None)


def classify(kernel, q_len=Q_LEN, kv_len=KV_LEN, head=0, **named):
    return tiles.classify(inputs_of(kernel), q_len, kv_len, head, Tables(kernel._sources, named))


def exact_classes(mask, found, head=0, q_len=Q_LEN, kv_len=KV_LEN):
    visible = mask(0, head, np.arange(kv_len - q_len, kv_len)[:, None], np.arange(kv_len))
    visible = np.broadcast_to(visible, (q_len, kv_len))
    # Rows past the end repeat the last query, and keys past the end are hidden.
    visible = np.pad(visible, [(0, -q_len % found.tokens), (0, 0)], "edge")
    visible = np.pad(visible, [(0, 0), (0, -kv_len % found.keys)])
    shares = visible.reshape(-1, found.tokens, visible.shape[1] // found.keys, found.keys).mean((1, 3))
    return np.select([shares == 0, shares == 1], [EMPTY, FULL], PARTIAL)


EXACT = {
    "causal": masks.causal(),
    "window": masks.sliding_window(70, 20),
    "chunked": masks.chunked(80),
    "prefix": masks.prefix_lm(150),
    "documents": masks.document(IDS),
}


@pytest.mark.parametrize("name", EXACT)
def test_built_ins_are_classed_exactly(uncompiled, name):
    found = classify(compile_with(GENERIC, "sm_90a", mask=EXACT[name]))
    np.testing.assert_array_equal(found.classes, exact_classes(EXACT[name], found))
    assert all(found.count(kind) for kind in (EMPTY, PARTIAL, FULL))


def test_with_no_mask_only_the_last_keys_are_partial(uncompiled):
    found = classify(compile_with(GENERIC, "sm_90a"))
    assert found.classes.tolist() == [[FULL] * 9 + [PARTIAL]] * 13


@pytest.mark.parametrize("head", [0, 1])
def test_a_mask_that_depends_on_the_head_through_floats(uncompiled, head):
    reaches = attnc.table(REACHES)
    kernel = compile_with(GENERIC, "sm_90a", mask=lambda b, h, i, j: i - j < (reaches[h] * 1.5).int())
    found = classify(kernel, head=head)
    exact = exact_classes(lambda b, h, i, j: i - j < REACHES[h] * 1.5, found, head)
    np.testing.assert_array_equal(found.classes, exact)


def test_a_named_table_is_read_from_what_is_given(uncompiled):
    ids = attnc.table(name="ids", dtype="i32", ndim=1)
    kernel = compile_with(GENERIC, "sm_90a", mask=lambda b, h, i, j: ids[i] == ids[j])
    found = classify(kernel, ids=IDS)
    np.testing.assert_array_equal(found.classes, exact_classes(EXACT["documents"], found))
    with pytest.raises(attnc.Error, match="reads the table 'ids'; give it with --tables"):
        classify(kernel)


def test_row_tiles_visit_a_tile_together_and_mask_it_each_by_itself(uncompiled):
    kernel = compile_with(BLACKWELL.replace(row_tiles=2), "sm_100a", mask=masks.causal())
    found = classify(kernel, 512, 512)
    assert ["".join("-pF"[kind] for kind in row) for row in found.classes] == [
        "pppp----",
        "FFpp----",
        "FFFFpppp",
        "FFFFFFpp",
    ]
    assert found.trips == 4 + 8


@pytest.mark.parametrize(
    "fields", [{"key_tiles": 2}, {"packed_heads": 2}, {"ctas": 2, "work_queue": "static"}], ids=str
)
def test_other_ways_to_cut_the_work(uncompiled, fields):
    mask = EXACT["documents"]
    found = classify(compile_with(GENERIC.replace(**fields), "sm_90a", mask=mask))
    exact = exact_classes(mask, found)
    assert (found.tokens, found.keys) == (16 * fields.get("ctas", 1) // fields.get("packed_heads", 1), 32)
    np.testing.assert_array_equal(found.classes == FULL, exact == FULL)
    assert 0 < found.count(EMPTY) == ((found.classes == EMPTY) & (exact == EMPTY)).sum()


def test_work_items_are_classed_in_several_rounds(uncompiled, monkeypatch):
    kernel = compile_with(GENERIC, "sm_90a", mask=EXACT["window"])
    whole = classify(kernel)
    monkeypatch.setattr(tiles, "_TILES_AT_ONCE", 30)
    pieces = classify(kernel)
    assert (pieces.classes.tolist(), pieces.trips) == (whole.classes.tolist(), whole.trips)


def test_too_many_tiles_are_refused(uncompiled):
    with pytest.raises(attnc.Error, match="at most 4194304 are drawn"):
        classify(compile_with(GENERIC, "sm_90a"), 2**24, 2**24)


@pytest.mark.parametrize("draw", range(12))
def test_random_masks_are_classed_conservatively(uncompiled, random_for, draw):
    mask = draw_mask(random_for(draw), Q_LEN, KV_LEN)
    found = classify(compile_with(GENERIC, "sm_90a", mask=mask))
    assert ((found.classes == exact_classes(mask, found)) | (found.classes == PARTIAL)).all()


def test_the_kernel_loads_the_tiles_that_are_drawn_even_where_the_analysis_is_not_exact():
    order = attnc.table(np.where(np.arange(KV_LEN) < 100, SHUFFLED, np.arange(KV_LEN)).astype(np.int32))

    def mask(b, h, i, j):
        return abs(order[j] - i) < 3

    kernel = compile_with(GENERIC, "sm_90a", heads=1, mask=mask)
    found, arguments = classify(kernel), dense(Q_LEN, KV_LEN, heads=1)
    with simulating(trace=True) as results:
        kernel(*(arguments[name] for name in "qkv"))
    loads = sum(len(result.trace.during("cp.async.bulk.tensor")) for result in results)
    # One load of Q for each row of tiles, and one each of K and V for each trip.
    assert loads == len(found.classes) + 2 * found.trips
    assert found.trips == found.classes.size - found.count(EMPTY)
    assert 0 < found.count(EMPTY) < (exact_classes(mask, found) == EMPTY).sum()

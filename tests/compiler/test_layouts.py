"""Seeded properties of the layout algebra."""

import json
from collections import Counter
from itertools import product

import numpy as np
import pytest

from attnc.dialects import layout
from attnc.dialects.layout import Digit, Layout, coordinates, extent, index_of
from attnc.simulator.shared_memory import swizzled

DRAWS = range(8)
# Each register layout, with the rows that one warp takes and the columns that come together.
UNITS = {layout.mma_fragments: (16, 8), layout.row_per_thread: (32, 1), layout.blocked: (8, 64)}


def draw_digits(random):
    """Digits that tile a rectangle, in any order and with any radixes."""
    digits, shape = [], [1, 1]
    for _ in range(random.randint(1, 6)):
        axis, size = random.randrange(2), random.randint(2, 5)
        digits.append(Digit(size, *((shape[0], 0) if axis == 0 else (0, shape[1]))))
        shape[axis] *= size
    random.shuffle(digits)
    return tuple(digits), shape


def holders(tile):
    """How many registers of all threads hold each element."""
    digits = tile.registers + tile.lanes + tile.warps
    indices = np.arange(extent(digits))
    return Counter(
        zip(*(np.broadcast_to(axis, indices.shape).tolist() for axis in coordinates(digits, indices)))
    )


def elements(shape):
    return set(product(*map(range, shape)))


@pytest.mark.parametrize("draw", DRAWS)
def test_index_of_inverts_coordinates(random_for, draw):
    digits, shape = draw_digits(random_for(draw))
    places = [coordinates(digits, index) for index in range(extent(digits))]
    assert set(places) == elements(shape)
    assert [index_of(digits, *place) for place in places] == list(range(extent(digits)))


@pytest.mark.parametrize("make", UNITS)
@pytest.mark.parametrize("draw", DRAWS)
def test_a_whole_tile_has_each_element_once_and_its_rows_stay_in_their_threads(random_for, draw, make):
    random, (rows, columns) = random_for(draw), UNITS[make]
    warps = random.choice((1, 4, 8, 12))
    shape = (rows * warps * random.randint(1, 2), columns * random.randint(1, 3))
    tile, vector = make(shape, warps), make((shape[0], 1), warps)
    assert (
        (extent(tile.lanes), extent(tile.warps))
        == (extent(vector.lanes), extent(vector.warps))
        == (32, warps)
    )
    assert tile.covers(shape) and not tile.covers((shape[0] + 1, shape[1]))
    assert holders(tile) == dict.fromkeys(elements(shape), 1)
    assert Layout.from_data(json.loads(json.dumps(tile.to_data()))) == tile

    # A row's maximum is broadcast with no shuffle only if every thread of the row has a copy.
    assert set(holders(vector)) == elements((shape[0], 1))
    for thread in range(32 * warps):
        assert len({coordinates(each.lanes + each.warps, thread)[0] for each in (tile, vector)}) == 1
    assert {row for row, _ in tile.register_coordinates()} == {
        row for row, _ in vector.register_coordinates()
    }


@pytest.mark.parametrize("columns", [32, 96, 128])
@pytest.mark.parametrize("rows", [64, 32])
def test_folded_rows_put_further_columns_in_the_spare_threads(rows, columns):
    tile = layout.folded_rows(rows)((rows, columns), 4)
    assert holders(tile) == dict.fromkeys(elements((rows, columns)), 1)
    firsts = [coordinates(tile.lanes + tile.warps, thread) for thread in range(128)]
    assert firsts == [(thread % rows, thread // rows * columns * rows // 128) for thread in range(128)]


@pytest.mark.parametrize("draw", DRAWS)
def test_shared_tiles_do_not_overlap_and_are_swizzled_as_tma_does(random_for, draw):
    random = random_for(draw)
    shape, width = (random.randint(2, 130), 8 * random.randint(1, 72)), random.choice((1, 2, 4))
    tile = layout.in_shared_memory(shape, width)
    offsets = tile.offset(*np.indices(shape))
    addresses = tile.swizzle(offsets)
    np.testing.assert_array_equal(addresses, swizzled(offsets, 128))
    assert np.unique(addresses).size == addresses.size and not (addresses % width).any()
    assert addresses.min() == 0 and addresses.max() < tile.size
    # Eight rows of one column lie in eight different groups of banks.
    assert np.unique(addresses[:8, -1] % 128 // 16).size == min(8, shape[0])


@pytest.mark.parametrize("width", [1, 2, 4])
def test_tensor_memory_addresses_have_the_lane_in_their_upper_half(width):
    rows, columns = np.indices((128, 256))
    offsets = layout.in_tensor_memory(width).offset(rows, columns)
    np.testing.assert_array_equal(offsets, rows << 16 | columns * width // 4)


@pytest.mark.parametrize("warps", range(1, 9))
def test_a_row_a_lane_divides_every_tile_that_can_be_copied(warps):
    shapes = [(rows, 1) for rows in range(8, 257, 8) if layout.blocked((rows, 1), warps).covers((rows, 1))]
    assert shapes and all(layout.row_per_lane(shape, warps).covers(shape) for shape in shapes)

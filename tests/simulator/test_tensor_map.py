"""What TMA needs of a tensor map's own address."""

import numpy as np
import pytest

from attnc.simulator import OutOfBounds, encode_tensor_map

from .handwritten import TILE, run, wait

ROW_BYTES = TILE.strides[0]
SKIPPED_ROWS = 4096


def load_through_a_map_moved_back(row):
    """Load 8 rows from `row` of the tile, through a map that starts before the tile, in unmapped memory."""
    body = f"""
        @first_thread mbarrier.init.shared.b64 [smem+2048], 1;
        @first_thread mbarrier.arrive.expect_tx.shared.b64 _, [smem+2048], 1024;
        @first_thread cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
            [smem], [map, {{0, {SKIPPED_ROWS + row}}}], [smem+2048];
        {wait("smem+2048")}
        ld.shared.u32 %r0, [slot];
        st.global.u32 [mine], %r0;
    """

    def moved_back(address, dims, **fields):
        dims = (dims[0], SKIPPED_ROWS + dims[1])
        return encode_tensor_map(address=address - SKIPPED_ROWS * ROW_BYTES, dims=dims, **fields)

    return run(body, encode=moved_back)


def test_a_box_in_bounds_does_not_read_the_maps_address():
    np.testing.assert_array_equal(load_through_a_map_moved_back(0), TILE[0])


@pytest.mark.parametrize("row", [1, 8])
def test_rows_out_of_bounds_read_the_maps_address(row):
    with pytest.raises(OutOfBounds, match="cp.async.bulk.tensor"):
        load_through_a_map_moved_back(row)

"""Wrap a few lines of PTX in a kernel, for tests of one behaviour."""

import struct

import numpy as np

from attnc.simulator import Memory, encode_tensor_map, launch

from .foreign.case import aligned, output_array

TEMPLATE = """\
.version 8.8
.target {target}
.address_size 64
.file 1 "example.py"
.extern .shared .align 1024 .b8 smem[];
.visible .entry kernel(.param .u64 out_param, .param .align 64 .b8 map_param[128])
{{
  .reg .pred %p<8>, first_thread, first_warp;
  .reg .b16 %h<8>;
  .reg .b32 %r<16>, tid, warp, base, slot, tmem;
  .reg .b64 %rd<8>, out, mine, map;
  mov.u32 tid, %tid.x;
  shr.u32 warp, tid, 5;
  setp.eq.u32 first_thread, tid, 0;
  setp.eq.u32 first_warp, warp, 0;
  mov.u32 base, smem;
  mad.lo.u32 slot, %laneid, 4, base;
  ld.param.u64 out, [out_param];
  mad.wide.u32 mine, tid, 4, out;
  mov.b64 map, map_param;
  cvta.param.u64 map, map;
{body}
}}
"""
SHARED_BYTES = 32768
# A tile of 8 rows of 128 bytes, which `map` describes.
TILE = aligned(np.arange(256, dtype=np.uint32).reshape(8, 32))


def wait(barrier, parity=0):
    test = f"mbarrier.try_wait.parity.shared.b64 done, [{barrier}], {parity};"
    return f"{{ .reg .pred done; again: {test} @!done bra again; }}"


def run(
    body,
    warps=1,
    target="sm_100a",
    ctas=1,
    out=None,
    tile=None,
    swizzle=0,
    encode=encode_tensor_map,
    results=None,
    **options,
):
    """Run `body`, and return the words at `out`. `mine` is a thread's word, `slot` a lane's in `smem`."""
    memory = Memory()
    out = output_array(32 * warps, np.uint32) if out is None else out
    tile = TILE.copy() if tile is None else tile
    address = memory.add(tile, "tile")
    tensor_map = encode(
        address=address, element_bytes=4, dims=tile.shape[::-1], strides=[128], box=(32, 8), swizzle=swizzle
    )
    result = launch(
        TEMPLATE.format(target=target, body=body),
        "kernel",
        grid=(ctas, 1, 1),
        block=(32 * warps, 1, 1),
        params=[struct.pack("Q", memory.add(out, "out")), tensor_map],
        memory=memory,
        **{"shared_bytes": SHARED_BYTES, **options},
    )
    if results is not None:
        results.append(result)
    return out


def without(body, text):
    """`body`, less the one line that contains `text`."""
    lines = body.splitlines()
    (position,) = (position for position, line in enumerate(lines) if text in line)
    return "\n".join(lines[:position] + lines[position + 1 :])

"""Single instructions, on the cases where NumPy's own rules differ from PTX's."""

import math
import struct

import numpy as np
import pytest

from attnc.simulator.matrices import Factor, product_of

from .foreign.case import output_array
from .handwritten import run

INF, NAN = float("inf"), float("nan")


def f32(value):
    return struct.unpack("I", struct.pack("f", value))[0]


def literal(value):
    return f"0f{f32(value):08X}" if isinstance(value, float) else str(value)


def result_of(body):
    out = run(f"mov.b32 %r1, 0; {body} st.global.v2.b32 [out], {{%r0, %r1}};", out=output_array(2, np.uint32))
    return int(out.view(np.uint64)[0])


@pytest.mark.parametrize(
    ("opcode", "operands", "expected"),
    [
        ("div.s32", (-7, 2), -3),
        ("rem.s32", (-7, 2), -1),
        ("div.u32", (-7, 2), 0x7FFFFFFC),
        ("mul.hi.s32", (-(2**31), 6), -3),
        ("mul.hi.u32", (-1, -1), -2),
        ("mad.hi.u32", (2**31, 4, 5), 7),
        ("add.sat.s32", (2**31 - 1, 5), 2**31 - 1),
        ("add.s16x2", (0x0001FFFF, 0x00010002), 0x00020001),
        ("min.s32", (-1, 1), -1),
        ("min.u32", (-1, 1), 1),
        ("max.relu.s32", (-1, -5), 0),
        ("shl.b32", (1, 32), 0),
        ("shr.u32", (-1, 40), 0),
        ("shr.s32", (-8, 40), -1),
        ("shr.s32", (-8, 1), -4),
        ("shf.l.wrap.b32", (0xF0000000, 1, 36), 0x1F),
        ("shf.r.clamp.b32", (1, 7, 36), 7),
        ("bfe.u32", (0xABCD, 4, 8), 0xBC),
        ("bfe.s32", (0xABCD, 4, 8), 0xBC - 256),
        ("bfe.s32", (-(2**31), 28, 8), -8),
        ("bfe.u32", (-1, 4, 0), 0),
        ("bfi.b32", (0x12, 0xFFFF, 4, 8), 0xF12F),
        ("prmt.b32", (0x33221180, 0x77665544, 0x8741), 0xFF774411),
        ("lop3.b32", (0b1100, 0b1010, 0b0110, 0x96), 0),
        ("lop3.b32", (0b1100, 0b1010, 0b0001, 0xEA), 0b1001),
        ("popc.b32", (0xF0F,), 8),
        ("clz.b32", (0,), 32),
        ("clz.b32", (0x100,), 23),
        ("brev.b32", (6,), 0x60000000),
        ("bfind.u32", (0,), -1),
        ("bfind.s32", (-5,), 2),
        ("bfind.shiftamt.u32", (0x100,), 23),
        ("bmsk.clamp.b32", (4, 40), 0xFFFFFFF0),
        ("szext.wrap.s32", (0x80, 8), -128),
        ("cvt.s32.s8", (0x180,), -128),
        ("cvt.sat.u8.s32", (-3,), 0),
        ("cvt.rzi.s32.f32", (-2.7,), -2),
        ("cvt.rni.s32.f32", (2.5,), 2),
        ("cvt.rzi.s32.f32", (3e9,), 2**31 - 1),
        ("cvt.rzi.u32.f32", (-1.0,), 0),
        ("cvt.rzi.s32.f32", (NAN,), 0),
        ("cvt.rmi.f32.f32", (-0.5,), -1.0),
        ("cvt.rn.f32.s32", (2**24 + 3,), 2.0**24 + 4),
        ("cvt.rz.f32.s32", (2**24 + 3,), 2.0**24 + 2),
        ("cvt.sat.f32.f32", (NAN,), 0.0),
        ("cvt.rn.bf16x2.f32", (1.0, -2.0), 0x3F80C000),
        ("cvt.rn.bf16x2.f32", (1 + 2.0**-8, 1 + 3 * 2.0**-8), 0x3F803F82),
        ("cvt.rz.bf16x2.f32", (-1.999, 1.999), 0xBFFF3FFF),
        ("cvt.rn.f16x2.f32", (1e6, 1.0), 0x7C003C00),
        ("cvt.rn.satfinite.relu.f16x2.f32", (1e6, -1.0), 0x7BFF0000),
        ("cvt.rn.satfinite.e4m3x2.f32", (1e3, 1.0), 0x7E38),
        ("cvt.rn.f16x2.e4m3x2", (0xC038,), 0xC0003C00),
        ("cvt.f32.bf16", (0xC000,), -2.0),
        ("cvt.rna.tf32.f32", (1 + 2.0**-11,), 1 + 2.0**-10),
        ("fma.rn.f32", (1 + 2.0**-12, 1 + 2.0**-12, -1.0), 2.0**-11 + 2.0**-24),
        ("add.rm.f32", (12582912.0, -1e-20), 12582911.0),
        ("add.rp.f32", (1.0, 1e-20), 1 + 2.0**-23),
        ("mul.rz.f32", (1e30, 1e30), 0x7F7FFFFF),
        ("mul.f32", (2.0**-100, 2.0**-30), 2.0**-130),
        ("mul.ftz.f32", (2.0**-100, 2.0**-30), 0.0),
        ("ex2.approx.ftz.f32", (-130.0,), 0.0),
        ("ex2.approx.ftz.f32", (-INF,), 0.0),
        ("lg2.approx.f32", (0.0,), -INF),
        ("rcp.approx.ftz.f32", (-0.0,), -INF),
        ("rsqrt.approx.f32", (4.0,), 0.5),
        ("tanh.approx.f32", (INF,), 1.0),
        ("max.f32", (NAN, -1.0), -1.0),
        ("max.NaN.f32", (NAN, -1.0), NAN),
        ("max.f32", (1.0, 2.0, 3.0), 3.0),
        ("copysign.f32", (-1.0, 3.0), -3.0),
        ("fma.rn.bf16x2", (0x40003F80, 0x40404040, 0x3F803F80), 0x40E04080),
        ("add.f16x2", (0x3C004000, 0x3C003C00), 0x40004200),
        ("set.lt.u32.s32", (-1, 0), -1),
    ],
)
def test_32_bit_result(opcode, operands, expected):
    bits = f32(expected) if isinstance(expected, float) else expected % 2**32
    assert result_of(f"{opcode} %r0, {', '.join(map(literal, operands))};") == bits


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("add.s64 %rd0, 0xFFFFFFFF, 1;", 2**32),
        ("sub.cc.u32 %r2, 0, 1; subc.u32 %r3, 5, 1; mov.b64 %rd0, {%r2, %r3};", 2**34 - 1),
        ("add.cc.u64 %rd1, -1, 2; madc.hi.s64 %rd0, -1, 5, 10;", 10),
        ("mul.wide.s32 %rd0, -3, 0x40000000;", -3 * 2**30),
        ("mad.wide.u32 %rd0, -1, 2, 3;", 2**33 + 1),
        ("mul.hi.u64 %rd0, -1, 16;", 15),
        ("div.s64 %rd0, -9000000001, 2;", -4500000000),
        ("shr.s64 %rd0, -4294967296, 33;", -1),
        ("shl.b64 %rd0, 3, 64;", 0),
        ("cvt.s64.s32 %rd0, -2;", -2),
        ("cvt.rzi.s64.f32 %rd0, 0f7F000000;", 2**63 - 1),
        ("cvt.f64.f32 %rd0, 0f3F800000;", 0x3FF0000000000000),
        ("selp.b64 %rd0, -5, 6, first_warp;", -5),
        ("mov.b64 %rd1, {0x3F800000, 0x40000000}; fma.rn.f32x2 %rd0, %rd1, %rd1, %rd1;", 0x40C0000040000000),
        ("mov.b16 %h0, -1; mov.b16 %h1, 2; mov.b64 %rd0, {%h0, %h1, %h1, %h0};", 0xFFFF00020002FFFF),
        ("mov.b32 {%h0, %h1}, 0x8000FFFF; shr.s16 %h1, %h1, 4; cvt.u64.u16 %rd0, %h1;", 0xF800),
    ],
)
def test_64_bit_result(body, expected):
    assert result_of(body + "mov.b64 {%r0, %r1}, %rd0;") == expected % 2**64


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("setp.ne.f32 %p0, 0f7FC00000, 0f00000000;", 0),
        ("setp.neu.f32 %p0, 0f7FC00000, 0f00000000;", 1),
        ("setp.lt.s16 %p0, 0xFFFF, 0;", 1),
        ("setp.lo.u64 %p0, -1, 0;", 0),
        ("setp.lt.and.s32 %p0, 0, 1, !first_warp;", 0),
        ("setp.lt.s32 %p1|%p0, 0, 1;", 0),
        ("setp.lt.f16x2 %p1|%p0, 0x00003C00, 0x3C000000;", 1),
        ("testp.finite.f32 %p0, 0f7F800000;", 0),
        ("mov.pred %p0, -1; @first_warp not.pred %p0, %p0; @!first_warp not.pred %p0, %p0;", 0),
    ],
)
def test_predicate(body, expected):
    assert result_of(body + "selp.u32 %r0, 1, 0, %p0;") == expected


def test_a_products_bits_are_those_of_the_exact_sum_in_any_row():
    draws = np.random.default_rng(0)
    a, b = (draws.integers(-255, 256, (2, 64, 16)) * 2.0 ** draws.integers(-6, 6, (2, 64, 16))).astype("f4")
    exact = np.float32([[math.fsum(row * column) for column in b] for row in a])
    assert np.array_equal(product_of(Factor(a, None), Factor(b, None)), exact)

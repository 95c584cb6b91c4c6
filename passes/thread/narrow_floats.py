"""Conversions of floats of 8 and 4 bits, two adjacent columns at a time."""

from __future__ import annotations

import math
from functools import partial

from mlir import ir
from mlir.dialects import nvvm

from attnc.dialects import tile
from attnc.dialects.types import element_of, i32, integer, scalar
from attnc.dialects.values import Val, constant, lift, select
from attnc.dtypes import NIBBLE_FACTOR

from .thread import Half, Nibbles, Thread, join, lowers, reinterpret

# The bits of e2m1's magnitudes: 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
_E2M1_BITS = {
    "f16": (0x0000, 0x3800, 0x3C00, 0x3E00, 0x4000, 0x4200, 0x4400, 0x4600),
    "bf16": (0x0000, 0x3F00, 0x3F80, 0x3FC0, 0x4000, 0x4040, 0x4080, 0x40C0),
}
_MANTISSA_BITS = {"f16": 10, "bf16": 7}
_BIAS_GAPS = {"f16": 2.0**14, "bf16": 2.0**126}  # between the exponents of these types and of e2m1


def _pair_of(element: ir.Type) -> ir.Type:
    return ir.VectorType.get([2], element)


def _word(bits: int) -> Val:
    return constant(bits - (bits >> 31 << 32))


def permute(low: Val, high: Val, selector: Val | int) -> Val:
    """Each of the selector's low four nibbles picks one of the eight bytes. With 8 added, only its sign."""
    return Val(nvvm.prmt(i32(), low.ssa, lift(selector).ssa, nvvm.PermuteMode.DEFAULT, hi=high.ssa))


def _e4m3_bits(value: Val) -> Val:
    """Ties go to even. Beside 2^14, an FP32's last place is that of e4m3's subnormal numbers."""

    def bits_of(number: Val) -> Val:
        return Val(reinterpret(number.ssa, i32()))

    size = value.apply("math.absf").min(448.0)
    normal = (bits_of(size) + 0x7FFFF + (bits_of(size) >> 20 & 1) >> 20) - (127 - 7 << 3)
    magnitude = select(size < 2.0**-6, bits_of(size + 2.0**14) & 0xF, normal)
    return select(value.eq(value), magnitude | bits_of(value) >> 24 & 0x80, 0x7F)


def narrow_to_e4m3(thread: Thread, low: ir.Value, high: ir.Value) -> ir.Value:
    if not thread.cta.has("cvt.e4m3x2"):
        both = _e4m3_bits(Val(low)) | _e4m3_bits(Val(high)) << 8
        return reinterpret(both.to(integer(16)).ssa, _pair_of(integer(8)))
    rounding = {"rnd": nvvm.FPRoundingMode.RN, "sat": nvvm.SaturationMode.SATFINITE}
    return nvvm.convert_f32x2_to_f8x2(_pair_of(integer(8)), high, low, scalar("e4m3"), **rounding)


def widen(thread: Thread, pair: ir.Value | Nibbles, source: ir.Type, element: ir.Type) -> Val:
    if isinstance(pair, Nibbles):
        half = element if element.width == 16 else scalar("f16")
        return _times(*_nibbles(thread, pair, half, 1.0)).to(element)
    if source == scalar("e8m0"):
        return _widen_e8m0(pair).to(element)
    return (widen_e4m3(thread, pair) if source == scalar("e4m3") else _widen_e5m2(pair)).to(element)


def widen_e4m3(thread: Thread, pair: ir.Value) -> Val:
    halves = _pair_of(scalar("f16"))
    if thread.cta.has("cvt.e4m3x2"):
        return Val(nvvm.convert_f8x2_to_f16x2(halves, pair, scalar("e4m3")))
    # Moved into the fields of an FP16, the bits are 2^8 too small. All ones carry into the exponent: NaN.
    both = Val(reinterpret(pair, integer(16))).to(i32(), unsigned=True)
    spread = (both | both << 8) & 0x00FF00FF
    magnitude = spread & 0x007F007F
    bits = (spread ^ magnitude) << 8 | (magnitude | (magnitude + 0x00010001) & 0x00800080) << 7
    return Val(reinterpret(bits.ssa, halves)) * join([constant(256.0, scalar("f16"))] * 2)


def _widen_e5m2(pair: ir.Value) -> Val:
    """It is the upper byte of an FP16."""
    both = Val(reinterpret(pair, integer(16))).to(i32(), unsigned=True)
    return Val(reinterpret(permute(both, constant(0), 0x1404).ssa, _pair_of(scalar("f16"))))


def _widen_e8m0(pair: ir.Value) -> Val:
    """It is the exponent of a BF16."""
    both = Val(reinterpret(pair, integer(16))).to(i32(), unsigned=True)
    return Val(reinterpret((permute(both, constant(0), 0x4140) << 7).ssa, _pair_of(scalar("bf16"))))


def _widen_e2m1(word: Val, half: ir.Type, factor: float) -> list[Val]:
    """Return a word for each byte. Four values' magnitudes are one selector, into a table of eight bytes."""
    exponent = int(math.log2(factor)) << _MANTISSA_BITS[str(half)]

    def looked_up(selector: Val, shift: int) -> Val:
        table = bytes(bits and bits + exponent >> shift & 0xFF for bits in _E2M1_BITS[str(half)])
        low, high = (_word(int.from_bytes(table[at : at + 4], "little")) for at in (0, 4))
        return permute(low, high, selector) if any(table) else constant(0)

    magnitudes, evens, words = word & 0x77777777, word << 4, []
    for selector, signs in ((magnitudes, 0xD9C8), (magnitudes >> 16, 0xFBEA)):
        upper = looked_up(selector, 8) | permute(evens, word, signs) & _word(0x80808080)
        lower = looked_up(selector, 0)
        words += [permute(lower, upper, 0x5140), permute(lower, upper, 0x7362)]
    return words


def _spread_e2m1(word: Val, half: ir.Type) -> list[Val]:
    """Return a word for each of the four places in a half, with magnitudes at the foot of the exponent."""

    def in_bf16(some: Val, at: int) -> Val:
        # A product moves sign and magnitude at once, and on the FMA units: logic has half of their rate.
        return (some & 0x000F000F << at) * (2**12 + 2**6 >> at) & _word(0x81C081C0)

    def in_f16(some: Val, at: int) -> Val:
        return some << 12 - at & _word(0x80008000) | some << 9 - at & 0x0E000E00

    move = in_bf16 if half == scalar("bf16") else in_f16
    return [move(some, at) for some in (word, word >> 8) for at in (0, 4)]


def _nibbles(thread: Thread, pair: Nibbles, half: ir.Type, factor: float) -> tuple[Val, float]:
    """Return two values, and what they must still be multiplied by to be the codes' times `factor`."""
    word = Val(pair.word)
    convert = partial(_spread_e2m1, word, half) if pair.apart else partial(_widen_e2m1, word, half, factor)
    bits = thread.once((pair.word, str(half), factor), convert)[pair.number]
    return Val(reinterpret(bits.ssa, _pair_of(half))), _BIAS_GAPS[str(half)] * factor if pair.apart else 1.0


def _times(pair: Val, factor: float) -> Val:
    return pair if factor == 1 else pair * join([constant(factor, ir.VectorType(pair.type).element_type)] * 2)


@lowers(tile.ScaleNibbles)
def _scale_nibbles(thread: Thread, scaled: tile.ScaleNibbles) -> None:
    codes, scales, half = thread.tile(scaled.codes), thread.tile(scaled.scales), element_of(scaled.value.type)

    def product(first: int) -> ir.Value:
        values, rest = _nibbles(thread, thread.element(codes, first).pair, half, NIBBLE_FACTOR)
        factors = thread.pair(thread.element(scales, first), thread.element(scales, first + 1))
        return (values * thread.once((factors, rest), lambda: _times(Val(factors), rest))).ssa

    def compute(register: int) -> Half:
        first = register - register % 2
        with scaled.op.location:
            return Half(thread.once((scaled.op, first), lambda: product(first)), register % 2)

    thread.defer(scaled.op, compute)

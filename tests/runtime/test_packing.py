import struct

import pytest

import attnc
from attnc.runtime.formulas import compile_formulas
from attnc.runtime.packing import Packer
from attnc.runtime.plan import Launch, Plan, Scalar, TensorMap


def pack(names, *parameters, grid=("batch", "1", "1")):
    plan = Plan("0", (Launch("f", grid, 128, 0, parameters, {}),))
    return Packer(plan, {"q", "k"}).pack(names, lambda *fields: repr(fields).encode().ljust(128))


def test_formulas_read_names_and_absent_ones_are_zero():
    evaluate = compile_formulas(
        ["cdiv(q_size1, 128) * batch", "7 if lse else min(3, -batch % 5)", "scale * 2"]
    )
    assert evaluate({"q_size1": 129, "batch": 3, "scale": 0.25}) == (6, 2, 0.5)


@pytest.mark.parametrize(
    "formula",
    [
        "open('x')",
        "q.real",
        "[q][0]",
        "'q'",
        "lambda: 1",
        "q ** 2",
        "min",
        "_names",
        "min(*q)",
        "q +",
        "q; k",
    ],
)
def test_anything_but_arithmetic_is_refused(formula):
    with pytest.raises(attnc.Error, match="formula"):
        compile_formulas([formula])


def test_each_parameter_gets_its_own_bytes():
    tensor_map = TensorMap("k", 2, ("64", "k_size1"), ("2 * k_stride1",), (64, 8), 128)
    scalars = [
        Scalar("i32", "-batch"),
        Scalar("pointer", "q"),
        Scalar("f32", "scale"),
        Scalar("i64", "k_stride1"),
    ]
    names = {"batch": 2, "q": 2**63, "scale": 0.5, "k": 4096, "k_stride1": 2**33}
    (packed,) = pack(names, *scalars[:3], tensor_map, scalars[3])
    encoded = packed.parameters[3]
    assert encoded.strip() == repr((4096, 2, (64, 1), (2**34,), (64, 8), 128)).encode()
    assert b"".join(packed.parameters) == struct.pack("<iQf128sq", -2, 2**63, 0.5, encoded, 2**33)


def test_launch_with_an_empty_grid_is_skipped():
    assert pack({"batch": 0}, Scalar("i32", "1")) == []


def test_value_too_large_for_its_parameter_is_named():
    with pytest.raises(attnc.Error, match=f"k_stride0 is {2**31}.*i32"):
        pack({"batch": 1, "k_stride0": 2**31}, Scalar("i32", "k_stride0"))

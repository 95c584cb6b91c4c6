import os
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import attnc
from attnc.commands import array_files
from attnc.commands.cli import main
from attnc.commands.verify.scenario import expected_for

from ..support.backends import assert_right
from ..support.inputs import dense, latent
from . import first_format, second_format

ARGUMENTS, EXPECTED = first_format.call()
ARRAYS = {name: np.asarray(value) for name, value in ARGUMENTS.items() if name != "tables"}
ARRAYS["tables.bias"] = first_format.BIAS


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ATTNC_CHECK", "1")  # a run on a GPU would leave it set


def run(kernel, *words):
    return main(["run", str(kernel), "--device", "simulator", "--target", "sm_90a", *words])


def test_each_output_of_a_program_is_written(tmp_path, capsys):
    arguments, expected = second_format.call()
    np.savez("in.npz", **{"tables.gates": arguments.pop("tables")["gates"]}, **arguments)
    assert run(second_format.unpack(tmp_path), "in.npz", "-o", "out.safetensors", "--lse") == 0
    assert "out [2, 2, 4, 64], out1 [2, 2, 4, 1], lse [2, 4, 2]" in capsys.readouterr().out
    results = array_files.read(Path("out.safetensors"))
    assert_right(expected[0], results["out"], results["lse"])
    assert_right(expected[1], results["out1"])


def test_spec_runs_where_it_is_told(backend, capsys):
    arguments = dense(5, 40, mask="causal")
    Path("specs.py").write_text(
        "import attnc\nsmall = attnc.Attention(q_heads=2, kv_heads=1, head_dim=64, mask=attnc.masks.causal())"
    )
    np.savez("in.npz", **{name: arguments[name].astype("f4") for name in "qkv"}, kv_lens=[40])
    options = [] if backend.on_gpu else ["--device", "simulator", "--target", backend.target]
    assert main(["run", "specs.py", "in.npz", "-o", "out.safetensors", "--lse", *options]) == 0
    printed = capsys.readouterr()
    place = "on cuda:0" if backend.on_gpu else "in the simulator"
    assert (
        f"out [1, 5, 2, 64], lse [1, 2, 5]; ran {backend.target} {place}" in printed.out and not printed.err
    )
    results = array_files.read(Path("out.safetensors"))
    assert_right(expected_for(arguments), results["out"], results["lse"])


def test_mla_decode_takes_its_own_names():
    arguments = latent([70, 5], cache="fp8_block128", mask=None, sinks=False, heads=16)
    Path("specs.py").write_text(
        "import attnc\nm = attnc.MLADecode(heads=16, cache='fp8_block128', batch_invariant=True)"
    )
    np.savez("in.npz", **{name: value for name, value in arguments.items() if name != "cache"})
    assert run("specs.py:m", "in.npz", "-o", "out.safetensors") == 0
    assert_right(expected_for(arguments, "sm_90a"), array_files.read(Path("out.safetensors"))["out"])


def test_each_way_to_store_the_inputs_gives_the_same_output(bundle, capsys):
    wide = {
        name: array.astype(">f8" if array.dtype.kind in "fV" else ">i2") for name, array in ARRAYS.items()
    }
    wide["page_table"] = ARRAYS["page_table"].astype(float)
    np.savez("raw.npz", **ARRAYS)
    np.savez_compressed("wide.NPZ.npz", **{name: np.asfortranarray(array) for name, array in wide.items()})
    safetensors.numpy.save_file({name: ARRAYS[name] for name in "qkv"}, "qkv.bin")
    np.savez("rest.npz", **{name: array for name, array in ARRAYS.items() if name not in ("q", "k", "v")})
    expected = attnc.load(bundle, target="sm_90a")(**ARGUMENTS)
    assert_right(EXPECTED, expected)
    for inputs in (["raw.npz"], ["wide.NPZ.npz"], ["qkv.bin", "rest.npz"]):
        assert run(bundle, *inputs, "-o", "out.npz") == 0
        with np.load("out.npz") as results:
            assert list(results) == ["out"] and results["out"].dtype == np.float32
            np.testing.assert_array_equal(results["out"], expected.astype(np.float32))
        os.remove("out.npz")
    assert capsys.readouterr().err == ""


def test_rounding_is_noted(bundle, capsys):
    np.savez("in.npz", **ARRAYS | {"q": ARRAYS["q"].astype("f4") * 1.001})
    assert run(bundle, "in.npz", "-o", "out.npz") == 0
    assert capsys.readouterr().err == "attnc: q is rounded from f32 to the kernel's bf16\n"


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"kv_len": [1, 2]}, "have 'kv_len', which is no argument; use: q, k, v, .*kv_lens.*tables.bias"),
        ({"k": None, "tables.bias": None}, "lack k, tables.bias"),
        ({"q": ARRAYS["q"].view("u2")}, "q holds uint16, and the kernel takes bf16"),
        ({"q": ARRAYS["q"][..., :32]}, r"q is bf16\[2, 2, 4, 32\]"),
        ({"k": np.full(ARRAYS["k"].shape, 500.0)}, "k holds 500.0, which the kernel's e4m3 cannot; divide"),
        ({"kv_lens": [9.5, 9]}, "kv_lens holds 9.5"),
        ({"kv_lens": [9, 10**6]}, r"kv_lens\[1\] is 1000000"),
        ({"scale": [1.0, 2.0]}, "give one number"),
        ({"scale": "big"}, "give real numbers"),
        ({"sinks": np.array([{}], object)}, "holds more than numbers"),
    ],
)
def test_bad_arrays_are_refused_and_the_output_is_kept(bundle, capsys, changes, message):
    np.savez("in.npz", **{name: array for name, array in (ARRAYS | changes).items() if array is not None})
    Path("out.npz").write_text("earlier")
    assert run(bundle, "in.npz", "-o", "out.npz") == 2
    assert re.search(message, capsys.readouterr().err)
    assert Path("out.npz").read_text() == "earlier"


@pytest.mark.parametrize(
    "words, message",
    [
        ("absent.npz -o out.npz", "absent.npz cannot be read"),
        ("half.npz -o out.npz", "half.npz is damaged"),
        ("half.safetensors -o out.npz", "half.safetensors is damaged"),
        ("one.npy -o out.npz", "holds one array with no name"),
        ("format_1/attnc_format_1.h -o out.npz", "is in neither format"),
        ("in.npz in.safetensors -o out.npz", "both have k"),
        ("in.npz -o ./in.npz", "would replace the input"),
        ("in.npz -o out.txt", "end its name with .npz or .safetensors"),
        ("in.npz -o absent/out.npz", "a folder that exists"),
        ("in.npz -o out.npz --device tpu", "--device is 'tpu'"),
    ],
)
def test_bad_files_are_refused(bundle, capsys, words, message):
    np.savez("in.npz", **ARRAYS)
    np.save("one.npy", np.zeros(3, ml_dtypes.bfloat16))
    safetensors.numpy.save_file(ARRAYS, "in.safetensors")
    for suffix in ("npz", "safetensors"):
        Path(f"half.{suffix}").write_bytes(Path(f"in.{suffix}").read_bytes()[:-999])
    before = sorted(os.listdir())
    assert run(bundle, *words.split()) == 2
    assert message in capsys.readouterr().err and sorted(os.listdir()) == before


@pytest.mark.parametrize("kernel", ["absent", "in.npz"])
def test_kernel_that_is_neither_spec_nor_bundle(capsys, kernel):
    np.savez("in.npz", **ARRAYS)
    assert run(kernel, "in.npz", "-o", "out.npz") == 2
    assert f"{kernel} is no bundle's folder and no file of specs" in capsys.readouterr().err

"""Compiles the tests' C."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import attnc
from attnc.commands.verify.gradients import with_named_tables

from ..support.inputs import sequences

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples" / "c"
STRICT = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Werror"]

needs_cc = pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def cuda_include():
    """The headers come with the nvidia-cuda-nvcc package, or with a toolkit."""
    toolkits = [os.environ.get("CUDA_HOME", "/usr/local/cuda"), "/usr"]
    if nvcc := shutil.which("nvcc"):
        toolkits.insert(0, Path(nvcc).resolve().parents[1])
    headers = [header for folder in sys.path for header in Path(folder).glob("nvidia/*/include/cuda.h")]
    headers += [header for root in toolkits for header in Path(root).glob("include/cuda.h")]
    assert headers, "cuda.h was not found"
    return headers[0].parent


def fake_libcuda(folder):
    library = folder / "libcuda.so.1"
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-isystem", cuda_include()]
    run("cc", *options, HERE / "fake_libcuda.c", "-ldl", "-o", library)
    return library


def build_example(folder, target):
    """Do what the example's first lines say. The fake only stands in for the linker's stub of libcuda."""
    kernels = folder / "kernels"
    run(sys.executable, "-m", "attnc", "build", EXAMPLE / "specs.py", "--target", target, "-o", kernels)
    (folder / "stub").mkdir()
    command = ["cc", *STRICT, EXAMPLE / "attention.c", "-isystem", cuda_include()]
    for name in ("prefill", "decode"):
        command += [kernels / name / f"attnc_{name}.c", "-I", kernels / name]
    return [*command, fake_libcuda(folder / "stub"), "-ldl", "-lm"]


def example_calls(folder):
    """Yield each kernel of the example, with the arguments and the output that it wrote to `folder`."""

    def read(name, *shape, dtype=ml_dtypes.bfloat16):
        return np.fromfile(folder / f"{name}.bin", dtype).reshape(shape)

    def arrays(kernel, tokens, keys):
        shapes = {
            "q": (2, tokens, 8, 64),
            "k": (-1, keys, 2, 64),
            "v": (-1, keys, 2, 64),
            "out": (2, tokens, 8, 64),
        }
        return {name: read(f"{kernel}_{name}", *shape) for name, shape in shapes.items()}

    decode = arrays("decode", 1, 16) | {
        "page_table": read("decode_page_table", 2, -1, dtype=np.int32),
        "kv_lens": read("decode_kv_lens", 2, dtype=np.int32),
        "tables": {"slopes": read("decode_slopes", 8, dtype=np.float32)},
        "num_splits": 4,
    }
    for name, arguments in (("prefill", arrays("prefill", 200, 200)), ("decode", decode)):
        out = arguments.pop("out")
        yield name, attnc.load(folder / "kernels" / name), arguments, out


def save_trainer(folder, target, **fields):
    """Save a kernel with sinks. Return a call with enough keys to fuse, if no table has a gradient."""
    arguments = sequences([70], [2100], heads=2, kv_heads=2, mask="causal", sinks=True, **fields)
    named = with_named_tables(arguments, lambda array: array)
    functions = {role: named.get(role) for role in ("mask", "score")}
    spec = attnc.Attention(q_heads=2, kv_heads=2, head_dim=64, sinks=True, backward=True, **functions)
    attnc.compile(spec, target).save(folder)
    return arguments


def moved(value, put):
    if isinstance(value, dict):
        return {name: moved(item, put) for name, item in value.items()}
    return put(value) if isinstance(value, np.ndarray) else value

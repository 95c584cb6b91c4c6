"""The on-disk cache recompiles or carries on, and never loads a broken entry."""

import errno
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import attnc
from attnc.compiler import cache
from attnc.compiler.graph import MergeProblem, Problem, Scatter
from attnc.compiler.targets import TARGETS

from .traced import traced

SPEC = "attnc.Attention(q_heads=2, kv_heads=1, head_dim=64, mask=attnc.masks.causal())"


@pytest.fixture(scope="module")
def real():
    """One real compilation, which the tests then hand out as often as they need."""
    entries = attnc.compile(eval(SPEC), "sm_90a")._entries
    return SimpleNamespace(inputs=entries.inputs(entries.main), compiled=entries.compiled(entries.main))


@pytest.fixture
def compiler(real, tmp_path, monkeypatch):
    calls = []
    pipeline = SimpleNamespace(compile_problem=lambda *inputs: calls.append(inputs) or real.compiled)
    monkeypatch.setattr(cache, "import_pipeline", lambda: pipeline)
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(tmp_path / "cache"))

    def get():
        compiled = cache.load_or_compile(*real.inputs)
        assert (compiled.ptx, compiled.cubin) == (real.compiled.ptx, real.compiled.cubin)
        assert (compiled.plan, compiled.report) == (real.compiled.plan, real.compiled.report)
        return len(calls)

    return SimpleNamespace(get=get, folder=tmp_path / "cache")


def python(code, folder):
    environment = {**os.environ, "ATTNC_CACHE_DIR": str(folder)}
    return subprocess.Popen([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, text=True)


def test_each_merge_has_an_entry_of_its_own(real, tmp_path, monkeypatch):
    calls = []
    pipeline = SimpleNamespace(compile_merge=lambda *inputs: calls.append(inputs) or real.compiled)
    monkeypatch.setattr(cache, "import_pipeline", lambda: pipeline)
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(tmp_path))
    problems = [MergeProblem(64, "bf16", "bf16", sinks) for sinks in (False, True)]
    wanted = [(problem, target) for problem in problems for target in TARGETS.values()]
    assert all(cache.load_or_compile_merge(*inputs).cubin == real.compiled.cubin for inputs in wanted * 2)
    assert calls == wanted


def test_second_look_up_does_not_compile(compiler):
    assert (compiler.get(), compiler.get()) == (1, 1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: data.replace(b"kernel 1", b"kernel 2", 1),
    ],
    ids=["empty", "truncated", "flipped", "newer"],
)
def test_broken_entry_is_replaced(compiler, damage):
    compiler.get()
    (entry,) = compiler.folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert (compiler.get(), compiler.get()) == (2, 2)


def test_entry_under_another_name_is_not_loaded(compiler):
    compiler.get()
    (entry,) = compiler.folder.iterdir()
    shutil.copy(entry, compiler.folder / "other.kernel")
    assert cache.load("other") is None


def test_folder_that_cannot_be_written(compiler):
    compiler.folder.write_text("a file is in the way")
    assert (compiler.get(), compiler.get()) == (1, 2)


def test_full_disk_leaves_nothing_behind(compiler, monkeypatch):
    def write_half(path, data):
        with path.open("wb") as file:
            file.write(data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert (compiler.get(), list(compiler.folder.iterdir())) == (1, [])


def test_kill_during_a_write_leaves_no_entry_and_is_tidied(compiler, monkeypatch):
    def die(path, destination):
        os.utime(path, (0, 0))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", die)
        compiler.get()
    assert (compiler.get(), [path.suffix for path in compiler.folder.iterdir()]) == (2, [".kernel"])


def test_two_processes_compile_the_same_kernel(tmp_path):
    code = f"import attnc; print(attnc.compile({SPEC}, 'sm_90a').cubin.hex())"
    first, second = (process.communicate()[0] for process in [python(code, tmp_path), python(code, tmp_path)])
    assert first == second != ""
    assert [path.suffix for path in tmp_path.rglob("*.*")] == [".kernel"]


def test_moved_cache_needs_no_compiler_and_no_heavy_import(compiler, real, tmp_path):
    compiler.get()
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["mlir", "numpy", "torch", "cuda", "attnc.simulator"]))
import attnc
print(len(attnc.compile({SPEC}, "sm_90a").cubin))
try:
    attnc.compile({SPEC}, "sm_100a")
except attnc.Error as error:
    print(error)
"""
    size, error = python(code, compiler.folder.rename(tmp_path / "moved")).communicate()[0].splitlines()
    assert int(size) == len(real.compiled.cubin) and "the compiler cannot be imported" in error


def test_key_covers_every_input(real, monkeypatch):
    problem, target, schedule = real.inputs
    out, lse = problem.outputs
    windowed = traced(mask=attnc.masks.sliding_window(9)).outputs[0]
    changes = {
        "outputs": [(out,), (replace(out, value=windowed), lse), (replace(out, stored="f16"), lse)],
        "queries": [replace(problem.queries, heads=4), replace(problem.queries, starts="cu_seqlens_q")],
        "keys": [replace(problem.keys, heads=2), replace(problem.keys, page_size=16)],
        "resident": ["key"],
        "positive_scale": [False],
        "batch_invariant": [True],
        "most_queries": [],  # it only chooses the schedule, which is in the key
        "maps_tiles": [False],
        "scatters": [(Scatter("d_table", out.value, ()),)],
        "group_parts": [2],
    }
    assert set(changes) == set(Problem.__dataclass_fields__)
    changed = [replace(problem, **{name: value}) for name, values in changes.items() for value in values]
    keys = [cache.cache_key(each, target, schedule) for each in changed]
    keys += [cache.cache_key(*real.inputs), cache.cache_key(problem, TARGETS["sm_100a"], schedule)]
    monkeypatch.setattr(cache, "compiler_digest", lambda: "edited")
    keys.append(cache.cache_key(*real.inputs))
    assert len(set(keys)) == len(keys)


def test_llvm_and_ptxas_run_once_for_one_input(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(tmp_path))
    pipeline, inputs = cache.import_pipeline(), (MergeProblem(64, "bf16", "bf16", False), TARGETS["sm_90a"])
    first = pipeline.compile_merge(*inputs)
    with monkeypatch.context() as broken:
        broken.setattr("attnc.compiler.llvm.run_upstream", None)
        broken.setattr("attnc.compiler.ptxas._run", None)
        assert pipeline.compile_merge(*inputs) == first
    assert pipeline.compile_merge(replace(inputs[0], sinks=True), inputs[1]).cubin != first.cubin
    assert [len(list((tmp_path / tool).iterdir())) for tool in ("llvm", "ptxas")] == [2, 2]

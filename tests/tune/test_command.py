"""`attnc tune`, from its arguments to the call that finds its winner."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

import attnc
from attnc.commands.cli import main
from attnc.commands.tune import run
from attnc.commands.tune.trials import Trials
from attnc.compiler import cache
from attnc.runtime import driver
from attnc.tunings import store

from ..support.backends import Simulator
from ..support.inputs import dense
from .jobs import SPECS, job, saved_ids

CAUSAL = [f"{SPECS}:causal", "--batch", "2", "--kv-len", "150"]
FEW = ["--candidates", "2", "--jobs", "2"]


class SimulatedTrials:
    """Stands in for the worker and the GPU: the simulator checks, and fewer keys in a tile are faster."""

    def __init__(self, make, request, device, environment):
        self._patch = pytest.MonkeyPatch()
        for name, value in environment.items():
            self._patch.setenv(name, value)
        self._trials = make(request, None)

    def call(self, method, schedules, rounds=None, *, seconds):
        if method == "fault_of":
            return self._trials.fault_of(schedules)
        return [[1e-6 * schedule.key_rows * schedule.query_rows**0.5] * rounds for schedule in schedules]

    def close(self):
        self._patch.undo()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNC_TUNING_DIR", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture
def pretend_gpu(monkeypatch):
    gpu = SimpleNamespace(number=0, name="Pretend GPU", capability=(9, 0), sm_count=132)
    monkeypatch.setattr(driver, "open_gpu", lambda number: gpu)
    monkeypatch.setattr(run, "Worker", SimulatedTrials)


def test_kernels_are_prepared_here_timed_with_no_compiler_and_then_found(
    folder, tmp_path, pretend_gpu, monkeypatch, capsys
):
    carried = str(tmp_path / "carried")
    assert main(["tune", *CAUSAL, *FEW, "--target", "sm_90a", "--prepare", carried]) == 0
    assert "holds 3 kernels" in capsys.readouterr().out and not folder.exists()

    monkeypatch.setenv("ATTNC_CACHE_DIR", str(tmp_path / "empty cache"))
    monkeypatch.setattr(cache, "import_pipeline", lambda: pytest.fail("this host has no compiler"))
    assert main(["tune", *CAUSAL, "--target", "sm_90a", "--prepared", carried]) == 0
    text = capsys.readouterr().out
    assert "3 ranked, 0 failed" in text and "timed on Pretend GPU" in text
    key_rows = int(re.search(r"The winner is .*key_rows=(\d+)", text)[1])
    tuned = job("causal")
    assert attnc.compile(tuned.spec, "sm_90a").report.schedule.key_rows == key_rows < tuned.default.key_rows

    assert main(["tune", "--list"]) == 0
    assert f"key_rows={key_rows}" in capsys.readouterr().out
    assert (
        main(["tune", f"{SPECS}:latent", "--kv-len", "99", "--target", "sm_90a", "--prepared", carried]) == 2
    )
    assert "holds no kernel for latent's entry 'short'" in capsys.readouterr().err


@pytest.mark.slow
def test_each_launch_of_a_backward_pass_is_prepared_timed_with_no_compiler_and_found(
    folder, tmp_path, pretend_gpu, monkeypatch, capsys
):
    work, carried = [*CAUSAL, "--target", "sm_90a", "--backward"], str(tmp_path / "carried")
    assert main(["tune", *work, "--candidates", "1", "--prepare", carried]) == 0
    with monkeypatch.context() as host:
        host.setenv("ATTNC_CACHE_DIR", str(tmp_path / "empty cache"))
        host.setattr(cache, "import_pipeline", lambda: pytest.fail("this host has no compiler"))
        assert main(["tune", *work, "--prepared", carried]) == 0
    assert capsys.readouterr().out.count("2 ranked, 0 failed") == 2

    kernel = attnc.compile(job("causal", backward=True).spec, "sm_90a")
    entries, records = kernel._entries.backward(), store.read_all(folder).values()
    chain = entries.chain(entries.variants["backward+by_head"])
    assert {x.schedule for x in chain.passes.values()} == {x.schedule for x in records}
    assert all(record.schedule for record in records)
    assert kernel.backward_entries["backward+by_head"].report.schedule == chain.main.schedule
    Simulator("sm_90a").check_gradients(dense(150, 150, heads=4, kv_heads=2, mask="causal"), kernel)


@pytest.mark.slow
def test_a_backward_launch_is_estimated(folder, capsys):
    assert (
        main(["tune", *CAUSAL, "--candidates=1", "--target", "sm_90a", "--estimate", "--launch", "key_sums2"])
        == 0
    )
    text = capsys.readouterr().out
    assert "launch key_sums2, on sm_90a" in text and "0 failed" in text
    assert any(float(ratio) != 1 for ratio in re.findall(r"^\| ([\d.]+) \|", text, re.MULTILINE))


def test_tuning_again_tries_the_stored_winner_first(folder, pretend_gpu, capsys):
    assert main(["tune", *CAUSAL, *FEW, "--target", "sm_90a"]) == 0
    (first,) = store.read_all(folder).values()
    assert main(["tune", *CAUSAL, "--candidates", "1", "--target", "sm_90a"]) == 0
    assert first.schedule is not None
    assert [each.schedule for each in store.read_all(folder).values()] == [first.schedule] * 2


def test_a_wrong_default_stores_nothing(folder, pretend_gpu, monkeypatch, capsys):
    monkeypatch.setattr(Trials, "fault_of", lambda self, schedule: "out is wrong")
    assert main(["tune", *CAUSAL, "--target", "sm_90a"]) == 1
    assert "the default schedule fails" in capsys.readouterr().err
    assert not list(folder.iterdir())


def test_an_estimate_says_that_it_is_one_and_stores_nothing(folder, capsys):
    assert main(["tune", *CAUSAL, *FEW, "--target", "sm_90a", "--estimate"]) == 0
    text = capsys.readouterr().out
    assert "nothing was timed" in text and "| Estimated cycles / default |" in text
    assert any(float(ratio) != 1 for ratio in re.findall(r"^\| ([\d.]+) \|", text, re.MULTILINE))
    assert not folder.exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("causal", "give a spec and a workload"),
        ("causal --kv-len 0", "--kv-len is 0"),
        ("causal --kv-len 9 --batch 0", "--batch is 0"),
        ("causal --kv-len 9,8", "--kv-len has 2 lengths"),
        ("causal --kv-len 9 --q-len -1", "--q-len is -1"),
        ("causal --kv-len 2000000000 --batch 2", "from 1 to 1073741823"),
        ("decode --kv-len 9 --q-len 3", "takes 2 at most"),
        ("nothing --kv-len 9", "is not defined"),
        ("causal --kv-len 9 --target sm_100a", "does not run on"),
        ("causal --kv-len 9 --table ids={ids}", "no function reads"),
        ("documents --kv-len 9", "--table ids=FILE.npy"),
        ("documents --kv-len 9 --table ids={folder}/none.npy", "cannot read"),
        ("documents --kv-len 9 --table ids={folder}/floats.npy", "converts to i32"),
        ("causal --kv-len 9 --store {ids}", "cannot write"),
        ("causal --kv-len 9 --prepared {folder}/none", "holds no kernel"),
        ("causal --kv-len 9 --target sm_80 --estimate", "no cycle model"),
        ("latent --kv-len 9 --backward", "has no gradients; drop --backward"),
        ("decode --kv-len 9 --backward", "a paged cache has no gradients"),
        ("causal --kv-len 9 --launch scores", "loops are in query_sums1, key_sums2"),
    ],
)
def test_bad_input_is_refused_before_anything_compiles(
    folder, tmp_path, pretend_gpu, monkeypatch, capsys, arguments, words
):
    monkeypatch.setattr(cache, "load_or_compile", lambda *inputs: pytest.fail("it compiled"))
    np.save(tmp_path / "floats.npy", np.zeros(9))
    name, *rest = arguments.format(ids=saved_ids(tmp_path), folder=tmp_path).split()
    assert main(["tune", f"{SPECS}:{name}", "--target", "sm_90a", *rest]) == 2
    assert words in capsys.readouterr().err


def test_a_store_that_is_off_is_not_written(capsys):
    assert main(["tune", *CAUSAL]) == 2
    assert "ATTNC_TUNING_DIR is off" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize(
    "arguments",
    [
        "causal --batch 32 --kv-len 2048",
        "decode --batch 64 --kv-len 4096,1000",
        "latent_656 --batch 16 --kv-len 2048",
        "documents --batch 8 --kv-len 400,300 --table ids={ids}",
    ],
    ids=lambda arguments: arguments.split()[0],
)
def test_a_search_on_the_gpu_stores_what_calls_then_find(gpu, folder, tmp_path, capsys, arguments):
    name, *rest = arguments.format(ids=saved_ids(tmp_path)).split()
    status = main(["tune", f"{SPECS}:{name}", *rest, "--candidates", "3", "--jobs", "3"])
    text = capsys.readouterr()
    assert status == 0 and "4 ranked, 0 failed" in text.out, text
    (record,) = store.read_all(folder).values()
    entry = re.search(r"entry (\S+) on", text.out)[1]
    kernel = attnc.compile(job(name).spec, gpu.target)
    assert kernel.entries[entry].report.schedule == (record.schedule or record.default)


@pytest.mark.slow
def test_a_program_with_two_outputs_is_searched(folder, capsys):
    options = ["--kv-len", "300", "--candidates", "3", "--target", "sm_90a", "--estimate"]
    assert main(["tune", f"{SPECS}:two_outputs", *options]) == 0
    assert "cycles" in capsys.readouterr().out


@pytest.mark.gpu
def test_a_backward_search_on_the_gpu_stores_a_record_for_each_launch(gpu, folder, capsys):
    work = [f"{SPECS}:causal", "--batch", "32", "--kv-len", "1024", "--backward"]
    status = main(["tune", *work, "--candidates", "3", "--jobs", "3"])
    text = capsys.readouterr()
    assert status == 0 and text.out.count("4 ranked, 0 failed") == len(store.read_all(folder)) == 2, text

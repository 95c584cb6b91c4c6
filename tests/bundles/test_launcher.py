import sys

import pytest

import attnc
from attnc.commands.spec_files import load_specs
from attnc.dtypes import dtype_name

from ..support.backends import assert_same_bits
from . import first_format
from .c_backward import BackwardFromC
from .c_interface import Ghost, Launcher, c_call
from .c_programs import EXAMPLE, HERE, build_example, example_calls, moved, needs_cc, run, save_trainer

pytestmark = needs_cc


@pytest.mark.parametrize("cases", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_launcher_on_a_fake_driver(cases):
    # A process can load only one libcuda, and other tests must see the machine's own.
    options = ["-q", "--noconftest", "-p", "no:cacheprovider", "-m", cases]
    run(sys.executable, "-m", "pytest", *options, HERE / "launcher_cases.py")


@pytest.mark.gpu
def test_c_example_gives_the_bits_of_python(gpu, tmp_path):
    run(*build_example(tmp_path, gpu.target), "-o", tmp_path / "attention")
    assert "largest error" in run(tmp_path / "attention", tmp_path)
    specs = load_specs(str(EXAMPLE / "specs.py"))
    for name, loaded, arguments, out in example_calls(tmp_path):
        for kernel in (loaded, attnc.compile(specs[name], gpu.target)):
            assert_same_bits(gpu.get(kernel(**moved(arguments, gpu.put))), out)


@pytest.mark.gpu
def test_c_launch_replays_in_a_graph(gpu, bundle, tmp_path):
    torch, kernel = gpu.torch, attnc.load(bundle)
    kernel.save(tmp_path / "current")  # the same code, under today's launcher
    launcher = Launcher(tmp_path / "current", tmp_path / "launcher.so")
    arguments = moved(first_format.call()[0], gpu.put) | {"k_scale": 0.01, "num_splits": 3}
    out = torch.zeros_like(arguments["q"])

    def ghost(value):
        if isinstance(value, dict):
            return {name: ghost(item) for name, item in value.items()}
        if not isinstance(value, torch.Tensor):
            return value
        return Ghost(dtype_name(value.dtype), tuple(value.shape), value.data_ptr(), value.stride())

    handle, call = launcher.open(), c_call(ghost(arguments | {"out": out}))
    size = launcher.workspace_bytes(handle, call)
    workspace = torch.full((size + 1,), 255, dtype=torch.uint8, device=gpu.device)[1:]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launcher.launch(handle, call, workspace.data_ptr(), size, torch.cuda.current_stream().cuda_stream)
    for length in (150, 40):
        arguments["kv_lens"][0] = length
        graph.replay()
        assert out.any()
        assert_same_bits(gpu.get(out), gpu.get(kernel(**arguments)))
    del graph
    launcher.close(handle)


@pytest.mark.gpu
@pytest.mark.parametrize("score", [None, "alibi"])
def test_c_gives_the_gradients(gpu, tmp_path, score):
    arguments = save_trainer(tmp_path / "trainer", gpu.target, score=score)
    kernel, launcher = (
        attnc.load(tmp_path / "trainer"),
        Launcher(tmp_path / "trainer", tmp_path / "launcher.so"),
    )
    gpu.check_gradients(arguments, kernel)  # which also gives this thread a context
    handle = launcher.open()
    gpu.check_gradients(arguments, BackwardFromC(gpu, kernel, launcher, handle), through_lse=True)
    launcher.close(handle)

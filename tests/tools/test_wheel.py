"""The folders reach a wheel through links, and an editable install would hide a gap."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest

from ..bundles.c_programs import STRICT, needs_cc, run

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The wheel, and the files that it should hold."""
    tmp_path = tmp_path_factory.mktemp("wheel")
    linked = [path.name for path in (ROOT / "attnc").iterdir() if path.is_symlink()]
    folders = {"attnc": "attnc"} | {f"attnc/{name}": name for name in linked}
    # A copy keeps the leftovers of earlier builds out of the wheel.
    project = tmp_path / "project"
    leftovers = shutil.ignore_patterns("__pycache__", ".*")
    for folder in folders.values():
        shutil.copytree(ROOT / folder, project / folder, symlinks=True, ignore=leftovers)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    sources = {
        f"{package}/{path.relative_to(project / folder)}"
        for package, folder in folders.items()
        for path in (project / folder).rglob("*")
        if path.is_file()
    }

    build = f"from setuptools.build_meta import build_wheel; build_wheel({str(tmp_path)!r})"
    result = subprocess.run([sys.executable, "-c", build], cwd=project, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (wheel,) = tmp_path.glob("*.whl")
    return wheel, sources


def test_wheel_holds_every_source_file_and_nothing_else(built):
    wheel, sources = built
    assert {
        "attnc/runtime/plan.py",
        "attnc/bundles/c/launcher.c",
        "attnc/bundles/c/launcher_interface.h",
    } <= sources
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == sources


@needs_cc
def test_installed_wheel_builds_and_runs_a_bundle_outside_the_checkout(built, tmp_path):
    pytest.importorskip("pip")
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    install = ["--python", python, "install", "--no-deps", "--no-index", built[0]]
    run(sys.executable, "-m", "pip", *install, env=environment)
    # The dependencies are borrowed. Their folder's .pth files, an editable install's too, are not read.
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))

    def outside(*command):
        return run(*command, cwd=tmp_path, env=environment)

    where = outside(python, "-c", "import attnc.runtime.plan as plan; print(plan.__file__)")
    assert where.strip() == str(packages / "attnc" / "runtime" / "plan.py")
    fields = (
        "q_heads=2, kv_heads=1, head_dim=64, max_q_len=1, batch_invariant=True, mask=attnc.masks.causal()"
    )
    (tmp_path / "specs.py").write_text(f"import attnc\nsmall = attnc.Attention({fields})")
    v = np.arange(3 * 64.0).reshape(1, 3, 1, 64)
    np.savez(tmp_path / "in.npz", q=np.zeros((1, 1, 2, 64)), k=v, v=v)
    command = python.with_name("attnc")
    outside(command, "build", "specs.py", "--target", "sm_90a", "-o", "kernels")
    outside("cc", *STRICT, "-c", "kernels/small/attnc_small.c")
    outside(command, "run", "kernels/small", "in.npz", "-o", "out.npz", "--device", "simulator")
    assert (np.load(tmp_path / "out.npz")["out"] == v.mean(axis=1)).all()

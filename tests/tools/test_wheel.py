"""The package list in pyproject.toml is kept by hand, and an editable install hides its gaps."""

import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_wheel_holds_every_source_file_and_nothing_else(tmp_path):
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    # A copy keeps the leftovers of earlier builds out of the wheel.
    project = tmp_path / "project"
    for folder in folders.values():
        shutil.copytree(ROOT / folder, project / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    sources = {
        f"{package.replace('.', '/')}/{path.relative_to(project / folder)}"
        for package, folder in folders.items()
        for path in (project / folder).rglob("*")
        if path.is_file()
    }
    assert "attnc/runtime/plan.py" in sources

    build = f"from setuptools.build_meta import build_wheel; build_wheel({str(tmp_path)!r})"
    result = subprocess.run([sys.executable, "-c", build], cwd=project, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == sources

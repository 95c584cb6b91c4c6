import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(shutil.which("cc") is None, reason="the fake libcuda needs a C compiler")
def test_gpu_path_on_a_fake_driver():
    # A process can load only one libcuda, and other tests must see the machine's own.
    cases = Path(__file__).with_name("driver_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", str(cases)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr

"""Commands that need the compiler say so on a machine that has only the runtime."""

import subprocess
import sys

import pytest

WITHOUT_MLIR = "import sys; sys.modules['mlir'] = None; from attnc.commands.cli import main; sys.exit(main())"
WORKLOAD = ["--kv-len", "100", "--target", "sm_90a"]


@pytest.mark.parametrize(
    "command, options",
    [("explain", []), ("tune", [*WORKLOAD, "--estimate"]), ("tune", [*WORKLOAD, "--prepare", "kernels"])],
)
def test_command_names_the_missing_compiler(command, options, tmp_path):
    (tmp_path / "specs.py").write_text("import attnc\nspec = attnc.Attention()")
    arguments = [sys.executable, "-c", WITHOUT_MLIR, command, "specs.py", *options]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    assert f"attnc: error: attnc {command}" in done.stderr and "needs the compiler" in done.stderr
    assert "mlir" in done.stderr and not (tmp_path / "kernels").exists()

import re

import pytest

from attnc.commands.cli import main


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert re.fullmatch(r"attnc \d+\.\d+\.\d+\n", capsys.readouterr().out)

import pytest

import attnc
from attnc.commands.spec_files import load_spec, load_specs

SPECS = """
import attnc
from neighbour_of_specs import HEADS

_base = attnc.Attention()
prefill = attnc.Attention(q_heads=HEADS)
latent = attnc.MLADecode()
if __name__ == "__main__":
    raise SystemExit
"""


@pytest.fixture
def specs(tmp_path):
    (tmp_path / "neighbour_of_specs.py").write_text("HEADS = 16")
    (tmp_path / "my:specs.py").write_text(SPECS)
    return tmp_path / "my:specs.py"


def test_a_file_gives_its_public_specs_in_order(specs):
    expected = [("prefill", attnc.Attention(q_heads=16)), ("latent", attnc.MLADecode())]
    assert list(load_specs(str(specs)).items()) == expected


def test_a_name_picks_one(specs):
    assert load_specs(f"{specs}:_base") == {"_base": attnc.Attention()}
    assert load_spec(f"{specs}:latent") == ("latent", attnc.MLADecode())
    with pytest.raises(attnc.Error, match="names prefill, latent; choose one"):
        load_spec(str(specs))


@pytest.mark.parametrize(
    "source, suffix, message",
    [
        (SPECS, ":decode", "'decode' in .* is not defined; name one of: prefill, latent"),
        (SPECS, ":HEADS", "is a int, not a spec"),
        (SPECS, ".missing", "cannot be read"),
        (SPECS, ".missing:prefill", r"py\.missing cannot be read"),
        ("x = 1", "", "names no attnc.Attention"),
        ("\nx = (", "", r"specs\.py:2: SyntaxError"),
        ("import attnc\n\na = attnc.Attention(head_dim=7)", "", r"specs\.py:3: .*head_dim is 7"),
        ("raise SystemExit(0)", "", "SystemExit"),
        ("\0", "", "null bytes"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(specs, source, suffix, message):
    specs.write_text(source)
    with pytest.raises(attnc.Error, match=message):
        load_specs(f"{specs}{suffix}")

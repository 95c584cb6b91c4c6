"""`attnc explain` and `attnc build` for the Blackwell targets that other tests leave out."""

import pytest

import attnc
from attnc.commands.cli import main
from attnc.commands.verify.latent_scenario import LatentScenario

from ..support.backends import Simulator
from ..support.inputs import dense

pytestmark = pytest.mark.slow
CARDS = {"sm_103a": "B300", "sm_120a": "RTX 5090"}
SPECS = """
import attnc

training = attnc.Attention(q_heads=2, kv_heads=1, head_dim=64, max_q_len=100, backward=True)
decode = attnc.Attention(q_heads=8, kv_heads=2, page_size=16, max_q_len=1, cache="nvfp4")
blocks = attnc.Attention(q_heads=1, kv_heads=1, block_size=(128, 64))
tokens = attnc.MLADecode(cache="fp8_flashmla", indices="slots")
"""


@pytest.fixture(autouse=True)
def specs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "specs.py").write_text(SPECS)


@pytest.mark.parametrize("name", ["training", "decode", "blocks", "tokens"])
@pytest.mark.parametrize("target", CARDS)
def test_explain_estimates_for_the_targets_card(target, name, capsys):
    assert (
        main(["explain", f"specs.py:{name}", "--target", target, *["--backward"] * (name == "training")]) == 0
    )
    text = capsys.readouterr().out
    assert CARDS[target] in text and "tensor cores" in text


@pytest.mark.parametrize("target", CARDS)
def test_a_bundle_gives_right_results(target):
    for name in ("training", "tokens"):
        assert main(["build", f"specs.py:{name}", "--target", target, "-o", "built"]) == 0
    backend, lists = Simulator(target), {"heads": 128, "cache": "fp8_flashmla", "indices": "slots"}
    backend.check(LatentScenario([1], [90], **lists).arguments(), kernel=attnc.load("built/tokens"))
    backend.check_gradients(dense(70, 90), attnc.load("built/training"))

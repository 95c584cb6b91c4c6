import importlib.util
import os

import pytest

# `make test-vllm` installs vLLM, and runs these.
collect_ignore_glob = [] if importlib.util.find_spec("vllm") else ["test_*.py"]
os.environ.update(VLLM_NO_USAGE_STATS="1")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(autouse=True)
def on_hopper(monkeypatch):
    import torch

    torch.manual_seed(0)
    monkeypatch.setattr("attnc._targets.DEFAULT_TARGET", "sm_90a")


@pytest.fixture
def forbid_compiling(monkeypatch):
    """Call it once the engine has started."""

    def forbid():
        monkeypatch.setattr(
            "attnc.compiler.cache._load_or_store", lambda *_: pytest.fail("a request compiled")
        )

    return forbid

"""The class that vLLM finds under attnc's name. It picks the backend for each kind of layer."""

from __future__ import annotations

import threading
from importlib import import_module
from typing import Any

from .._extras import require

require("vllm", "0.36")

from ._dense import DenseBackend

_chosen = threading.local()


class AnyBackend(DenseBackend):
    """vLLM validates a layer's configuration with a class, and next asks that class for its name to load."""

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        if not layer["use_mla"]:
            _chosen.backend = DenseBackend
        elif layer["use_sparse"]:  # MLA's base classes take seconds to import
            _chosen.backend = import_module("._sparse", __package__).SparseBackend
        else:
            _chosen.backend = import_module("._latent", __package__).LatentBackend
        reasons: list[str] = _chosen.backend.validate_configuration(**layer)
        return reasons

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        backend = vars(_chosen).pop("backend", DenseBackend)
        return backend.__module__, backend.__qualname__

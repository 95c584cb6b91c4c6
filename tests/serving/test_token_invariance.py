"""With batch_invariant="tokens", a token's bits do not depend on how it is batched or cached."""

import numpy as np
import pytest

import attnc
from attnc._kernel import uncompiled
from attnc.compiler.targets import find_target
from attnc.errors import ArgumentError
from attnc.kernels.schedules.invariance import Arithmetic

from ..support.backends import assert_same_bits, on_other_targets
from ..support.inputs import latent, sequences

TOKENS = 300
TOKENWISE = {"batch_invariant": "tokens"}
CHUNKS = [(130, 205), (299, 300), (0, 3)]
STEPS = [(end - 1, end) for end in (1, 128, 129, 257, 300)]


def whole(**fields):
    """Keys grow, so that each row's maximum keeps moving."""
    arguments = sequences([TOKENS], [TOKENS], **{"mask": "causal"} | fields) | TOKENWISE
    if (k := arguments["k"]).itemsize > 1:
        arguments["k"] = (k * np.linspace(0.5, 5, TOKENS)[:, None, None]).astype(k.dtype)
    return arguments


def pieces(arguments, spans, page_size):
    """Return a ragged call with a sequence for each span of queries, and the keys up to its end."""
    q = np.concatenate([arguments["q"][0, start:end] for start, end in spans])
    starts = np.cumsum([0, *(end - start for start, end in spans)], dtype=np.int32)
    ends, call = np.array([end for _, end in spans], np.int32), arguments | {"q": q, "cu_seqlens_q": starts}
    if page_size is None:
        keys = {name: np.concatenate([arguments[name][0, :end] for end in ends]) for name in "kv"}
        return call | keys | {"cu_seqlens_k": np.cumsum([0, *ends], dtype=np.int32)}
    pages = -(-TOKENS // page_size)
    for name in "kv":
        rows = np.resize(arguments[name], (pages, page_size, *arguments[name].shape[2:]))
        call[name] = rows[::-1].copy()
    table = np.tile(np.arange(pages, dtype=np.int32)[::-1], (len(spans), 1))
    return call | {"page_table": table, "kv_lens": ends}


def check(backend, arguments, *calls):
    out, lse = backend.check(arguments)
    for spans, page_size in calls:
        tokens = np.concatenate([np.arange(*span) for span in spans])
        found, found_lse = backend.run(pieces(arguments, spans, page_size) | {"num_splits": 3})
        assert_same_bits(out[0, tokens], found)
        assert_same_bits(lse[0][:, tokens], found_lse)


@pytest.mark.either_target
def test_prefill_chunks_and_decode(backend):
    check(backend, whole(), ([(100, 300), *CHUNKS], None), (STEPS, 16))


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"depth": 128, "heads": 4, "mask": "window", "sinks": True},
        {"depth": 128, "score": "alibi", "dtype": "f16"},
        {"depth": 256, "score": "softcap"},
        {"depth": 192, "v_depth": 128},
        {"depth": 512},
        {"depth": 128, "fp8_scales": "tensor"},
        {"depth": 128, "fp8_scales": "tensor", "dtype": "e4m3", "fp8_mma": True},
    ],
    ids=lambda fields: "-".join(map(str, fields.values())),
)
def test_features(backend, fields):
    check(backend, whole(**fields), ([(100, 300), *CHUNKS], 64), (STEPS, 1))


@pytest.mark.slow
@on_other_targets
def test_other_targets(backend):
    check(backend, whole(), ([(100, 300), *CHUNKS], 16), (STEPS, 16))


@pytest.mark.slow
def test_mla(backend):
    arguments = latent([200], q_len=3) | TOKENWISE
    last = arguments | {"q": arguments["q"][:, :1].copy(), "kv_lens": np.array([198], np.int32)}
    assert_same_bits(backend.check(arguments)[0][:, :1], backend.run(last)[0])


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a", "sm_120a"])
def test_every_entry_has_one_arithmetic(target):
    for depth, kv_dtype in [(128, "e4m3"), (256, "bf16")]:
        found = set()
        for page_size in (None, 2, 48):
            spec = attnc.Attention(
                q_heads=8, kv_heads=2, head_dim=depth, kv_dtype=kv_dtype, page_size=page_size, **TOKENWISE
            )
            for _, _, schedule in uncompiled(spec, target)._entries.pipeline_inputs():
                assert not schedule.split_keys
                found.add(Arithmetic.of(schedule, find_target(target)))
        assert len(found) == 1


def test_what_would_change_the_bits_is_refused():
    with pytest.raises(ArgumentError, match="True, False or 'tokens'"):
        attnc.attention(*(whole()[name] for name in "qkv"), batch_invariant="token", target="sm_90a")
    spec = attnc.Attention(q_heads=2, kv_heads=1, head_dim=64, **TOKENWISE)
    kernel = uncompiled(spec, "sm_90a")
    with pytest.raises(ArgumentError, match="another schedule"):
        attnc.compile(spec, "sm_90a", kernel._entries.pipeline_inputs()[0][2])
    with pytest.raises(ArgumentError, match="never splits"):
        kernel(*(whole()[name] for name in "qkv"), num_splits=2, return_partials=True)

"""Bad input gets an attnc.Error that names its cause, and nothing is launched."""

import ml_dtypes
import numpy as np
import pytest

import attnc

from .probe_plan import normal, qkv

Q, K, V = qkv()
E4M3 = ml_dtypes.float8_e4m3fn
FP8 = {"q": Q.astype(E4M3), "k": K.astype(E4M3), "v": V.astype(E4M3)}
POOL = normal(3, 4, 2, 64)
PAGED = {"k": POOL, "v": POOL, "page_table": [[0, 1], [2, 9]], "kv_lens": [8, 4]}
RAGGED = {"q": Q[0], "k": K[0], "v": V[0], "cu_seqlens_q": [0, 2, 5], "cu_seqlens_k": [0, 3, 7]}
SHORT = attnc.table(np.ones(4, bool))
NAMED = attnc.table(name="keep", dtype="bool", ndim=1)


def named(b, h, q_idx, kv_idx):
    return NAMED[kv_idx]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"q": [1.0]}, "q cannot be used: it is a list"),
        ({"v": None}, "v cannot be used"),
        ({"q": Q[0]}, r"q is bf16\[5, 4, 64\]"),
        ({"q": Q.astype(np.float64)}, "dtype is f64"),
        ({"q": Q.astype(np.float32), "k": K.astype(E4M3)}, "q's dtype is f32.*is e4m3; use f32 keys"),
        ({"q": Q.astype(E4M3)}, "q's dtype is e4m3.*is bf16; use e4m3 or e5m2 keys"),
        ({"q_scale": 2.0}, "q_scale is for an e4m3 q"),
        ({**FP8, "q_scale": np.ones(2)}, r"q_scale is f64\[2\].*\[4\]"),
        ({"out_dtype": "e5m2"}, "out_dtype is e5m2"),
        ({"out_dtype": ["f32"]}, "out_dtype is"),
        (
            {"out_dtype": "f32", "out": Q.copy()},
            r"out is bf16.*takes f32\[2, 5, 4, 64\]: give that, or set out_dtype",
        ),
        ({"return_partials": True}, "need num_splits"),
        ({"k": K.astype(np.float16)}, r"k's \(kv_dtype\) is f16"),
        ({"v": V.astype(np.float16)}, r"v is f16.*takes bf16\[2, 7, 2, 64\]"),
        ({"q": Q[:, :, :3]}, "3 heads and k has 2"),
        ({"k": K[:1]}, r"k is bf16\[1, 7, 2, 64\].*\[2, keys, 2, 64\]"),
        ({"k": K[..., :32]}, r"k is bf16\[2, 7, 2, 32\]"),
        ({"v": V[:, :6]}, r"v is bf16\[2, 6, 2, 64\]"),
        ({"v": V[..., :20]}, "v_head_dim is 20.*pad it with zeros to 24"),
        ({"scale": float("nan")}, "scale is nan"),
        ({"scale": "1"}, "scale is '1'"),
        ({"mask": np.ones((5, 7), bool)}, "mask is a ndarray"),
        ({"sinks": np.zeros(3)}, r"sinks is f64\[3\].*\[4\]"),
        ({"k_scale": 2.0}, "k_scale is for an e4m3 cache"),
        ({"q_offset": 1.0}, "q_offset is 1.0"),
        ({"q_offset": 2**31 - 2}, "q_offset is 2147483646"),
        ({"q_offset": [1, 2, 3]}, r"q_offset is i64\[3\]"),
        ({"kv_offset": [0, 2**40]}, r"kv_offset\[1\]"),
        ({"num_splits": -1}, "num_splits is -1"),
        ({"target": "sm_75"}, "target is 'sm_75'"),
        ({"stream": 0}, "stream was given"),
        ({"out": Q[:1].copy()}, r"out is bf16\[1, 5, 4, 64\]; this kernel takes bf16\[2, 5, 4, 64\]"),
        ({"out": np.broadcast_to(Q[:1], Q.shape)}, "read-only"),
        ({"out": Q}, "same memory as q"),
        ({"kv_lens": [7.0, 1.0]}, "kv_lens is f64"),
        ({"kv_lens": [7, 8]}, r"kv_lens\[1\] is 8; k holds 0 to 7"),
        ({"kv_lens": [7, 2**32]}, r"kv_lens\[1\] is 4294967296"),
        ({"cache_lens": [-2, 1]}, r"^cache_lens\[0\] is -2"),
        ({"cache_lens": [1.0, 1.0]}, "^cache_lens is f64"),
        ({"cache_lens": [[1], 1]}, "^cache_lens is not a list"),
        ({"cache_lens": "1"}, "^cache_lens cannot be used"),
        ({**RAGGED, "cache_lens": [1, 1]}, "^cache_lens was given"),
        ({"kv_offset": -(2**40)}, "give -2147483647 to 2147483640"),
        ({"scale": np.ones((200, 1))}, r"^scale is an array of float64\[200, 1\];"),
        ({"num_splits": list(range(999))}, r"^num_splits is \[0, 1, 2, 3, 4, 5, \.\.\.\];"),
        ({"target": np.ones(99)}, r"^target is an array of float64\[99\];"),
        ({"mask": attnc.masks.causal}, r"^mask is attnc.masks.causal, .*write attnc.masks.causal\(\)"),
        ({"score": attnc.scores.softcap}, r"^score is attnc.scores.softcap, .*softcap\(cap\)"),
        (
            {"mask": attnc.scores.softcap(1)},
            r"test_bad_input.py:\d+: error: the mask raised TypeError: <lambda>",
        ),
        ({"mask": attnc.masks.any_of(lambda i, j: i > j)}, r"test_bad_input.py:\d+: error: the mask raised"),
        ({"q_lens": [-1, 5]}, r"q_lens\[0\] is -1"),
        ({**PAGED, "kv_lens": [8, 5]}, r"page_table\[1, 1\] is 9; k has 3 pages"),
        ({**PAGED, "kv_lens": [9, 4]}, r"kv_lens\[0\] is 9; page_table holds"),
        ({**PAGED, "page_table": [[0, 1]]}, r"page_table is i64\[1, 2\]"),
        ({**RAGGED, "cu_seqlens_q": [0, 4, 3]}, r"cu_seqlens_q\[2\] is 3; offsets must not decrease"),
        ({**RAGGED, "cu_seqlens_k": [0, 3, 8]}, r"cu_seqlens_k\[2\] is 8; k has 7"),
        ({**RAGGED, "cu_seqlens_k": [0, 7]}, r"cu_seqlens_k is i64\[2\]"),
        ({**RAGGED, "cu_seqlens_k": None}, "give cu_seqlens_k"),
        ({**RAGGED, "q_lens": [1, 1]}, "q_lens was given"),
        ({"mask": named}, "reads table 'keep'"),
        ({"mask": named, "tables": {"keep": np.ones(7)}}, r"tables\['keep'\] is f64\[7\].*takes bool\[any\]"),
        ({"tables": {"kep": np.ones(7)}}, "'kep', which no function reads"),
        (
            {"mask": lambda b, h, i, j: SHORT[j]},
            r"test_bad_input.py:\d+: error: index 4 .*bool\[4\].*kv_idx=4",
        ),
        ({"mask": lambda b, h, i, j: SHORT[j] & SHORT[j]}, "index 4"),
        ({"mask": lambda b, h, i, j: (j < 5) & SHORT[j]}, "index 4"),
        ({"score": lambda s, b, h, i, j: s + SHORT[-h - 2]}, "index -5.*h=3"),
    ],
)
def test_call(recorder, change, words):
    with pytest.raises(attnc.Error, match=words):
        attnc.attention(**{"q": Q, "k": K, "v": V, **change})
    assert not recorder.launches


@pytest.mark.parametrize(
    "change",
    [
        PAGED,
        {"mask": lambda b, h, i, j: SHORT[j], "kv_lens": [4, 0]},
        {"mask": lambda b, h, i, j: (j < 4) & SHORT[j]},
        {"mask": lambda b, h, i, j: (j >= 4) | SHORT[j]},
        {"mask": attnc.masks.sliding_window(3), "score": lambda s, b, h, i, j: s + SHORT[i - j]},
        {"score": attnc.scores.bias(np.zeros((1, 1, 5, 7)))},
    ],
)
def test_indices_that_nothing_uses_are_allowed(recorder, change):
    attnc.attention(**{"q": Q, "k": K, "v": V, **change})
    assert len(recorder.launches) == 1


@pytest.mark.parametrize(
    ("fields", "change", "words"),
    [
        ({"sinks": True}, {}, "give sinks="),
        ({}, {"sinks": np.zeros(4)}, "sinks=True"),
        ({"page_size": 4}, {}, "give page_table"),
        ({"page_size": 8}, PAGED, r"\[pages, 8, 2, 64\]"),
        ({}, PAGED, "page_size="),
        ({"ragged": True}, {}, "give cu_seqlens_q"),
        ({}, RAGGED, "ragged=True"),
        ({"max_q_len": 4}, {}, "at most 4 tokens"),
        ({"max_q_len": 2, "ragged": True}, RAGGED, "at most 2 tokens"),
        ({"program": lambda q, k, v, at: (q @ k.T) @ v}, {"return_lse": True}, "no softmax"),
        (
            {"program": lambda q, k, v, at: (q @ k.T) @ v},
            {"return_partials": True, "num_splits": 2},
            "no softmax",
        ),
    ],
)
def test_call_that_differs_from_the_spec(recorder, fields, change, words):
    kernel = attnc.compile(attnc.Attention(q_heads=4, kv_heads=2, head_dim=64, **fields))
    with pytest.raises(attnc.Error, match=words):
        kernel(**{"q": Q, "k": K, "v": V, **change})
    assert not recorder.launches


@pytest.mark.parametrize(
    "fields",
    [
        {"q_heads": 0},
        {"head_dim": 64.0},
        {"head_dim": 520},
        {"page_size": 0},
        {"sinks": np.zeros(32)},
        {"score": 50},
        {"out_dtype": "i32"},
    ],
)
def test_spec(fields):
    with pytest.raises(attnc.Error, match=f"^{next(iter(fields))} is"):
        attnc.Attention(**fields)


def test_a_count_that_is_too_large_is_told_its_range():
    with pytest.raises(attnc.Error, match="page_size is 2147483648; give an integer from 1 to 2147483647"):
        attnc.Attention(page_size=2**31)


def test_workspace_bytes_names_an_unknown_argument(recorder):
    kernel = attnc.compile(attnc.Attention(q_heads=4, kv_heads=2, head_dim=64))
    with pytest.raises(attnc.Error, match="workspace_bytes got splits="):
        kernel.workspace_bytes(Q, K, V, splits=2)


def test_simulator_refuses_too_much_work_unless_the_mask_hides_it(recorder, monkeypatch):
    keys = np.broadcast_to(K[:, :1], (2, 2**22, 2, 64))
    with pytest.raises(attnc.Error, match="ATTNC_SIMULATOR_LIMIT"):
        attnc.attention(Q, keys, keys)
    attnc.attention(Q, keys, keys, mask=attnc.masks.sliding_window(1000))
    monkeypatch.setenv("ATTNC_SIMULATOR_LIMIT", "inf")
    attnc.attention(Q, keys, keys)
    assert len(recorder.launches) == 2

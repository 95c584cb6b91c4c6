"""A kernel's entries, and the rules that choose one for a call.

The rules are formulas, as in a launch plan, so a bundle stores them and its C launcher evaluates them. They
read these names of a call that has work to do:

- `batch`; `total_q`, all its query tokens; `max_q_len` and `max_kv_len`, the most that a sequence may have.
- `sm_count`, `scale`, and `num_splits` (0 to let the kernel choose).
- `return_partials` and `ragged_keys`, 0 or 1.
"""

from __future__ import annotations

from typing import NamedTuple

SHORT_ROWS = 64  # queries are short if those of a whole group of heads fit in this many rows
LONG_ROWS = 128
# Below these cache lengths, the launch that combines splits costs more than splitting saves.
SPLIT_SHORT_FROM, SPLIT_LONG_FROM = 512, 4096
# Larger clusters are slower: a GPC seldom has room for them. A CTA reads about 110 keys of depth 128 a
# microsecond, so with more keys than these, it pays to plan equal shares over all the SMs.
MOST_CLUSTER_SPLITS, KEYS_A_CLUSTER_CTA = 8, 512
CLUSTER_LONG_ROWS = 64
FEWEST_SMS = 2 * MOST_CLUSTER_SPLITS  # a smaller slice of a GPU may have no room for a cluster
PAIR_WAVES = 4
SMALLEST_POSITIVE_SCALE = 1e-12  # other terms of a score may be divided by it


class Variant(NamedTuple):
    """What sets an entry apart. The flags that follow from a call's shapes come before the last two."""

    short_queries: bool
    split_keys: bool
    in_clusters: bool
    in_pairs: bool
    positive_scale: bool
    ragged_keys: bool

    @property
    def name(self) -> str:
        flags = {
            "split": self.split_keys,
            "clusters": self.in_clusters,
            "pairs": self.in_pairs,
            "ragged_keys": self.ragged_keys,
            "any_scale": not self.positive_scale,
        }
        return "+".join(["short" if self.short_queries else "long", *(name for name in flags if flags[name])])

    @classmethod
    def named(cls, name: str) -> Variant:
        flags = name.split("+")
        return cls(
            "short" in flags,
            "split" in flags,
            "clusters" in flags,
            "pairs" in flags,
            "any_scale" not in flags,
            "ragged_keys" in flags,
        )


class ClusterLimits(NamedTuple):
    """What the rules must know of a kernel's entries in clusters."""

    queries: int  # of a sequence, that fit in the short entry's tile; 0 if there is none
    window: int | None
    has_prefill: bool


def whole_group(group: int) -> int:
    return min(1 << (group - 1).bit_length(), SHORT_ROWS)


def _is_small_decode(limits: ClusterLimits, kv_heads: int) -> str:
    """The host knows only the most keys that a sequence may have, so that bounds the time of any lengths."""
    items = f"batch * {kv_heads}"
    keys = f"min(max_kv_len, {limits.window})" if limits.window else "max_kv_len"
    sizes = [MOST_CLUSTER_SPLITS >> shift for shift in range(MOST_CLUSTER_SPLITS.bit_length() - 1)]
    size = f"({''.join(f'{each} if {items} * {each} <= sm_count else ' for each in sizes)}1)"
    # Where the clusters fill much of the GPU, equal shares are shorter only if the lengths are unequal.
    factor = f"((4 if batch == 1 else 2) if 3 * {items} * {size} >= sm_count else 1)"
    return f"max_q_len <= {limits.queries} and {keys} <= {KEYS_A_CLUSTER_CTA} * {size} * {factor}"


def _is_small_prefill(q_heads: int) -> str:
    """All its items must run at once. Two on an SM multiply more slowly than one of twice the rows."""
    items = f"batch * cdiv(max_q_len, {CLUSTER_LONG_ROWS}) * {q_heads}"
    alone = f"{items} <= sm_count and max_kv_len < {SPLIT_LONG_FROM}"
    return f"{alone} or {items} <= 2 * sm_count and max_kv_len <= {KEYS_A_CLUSTER_CTA}"


def _suits_clusters(limits: ClusterLimits | None, short: str, q_heads: int, kv_heads: int) -> str:
    if not (limits and (limits.queries or limits.has_prefill)):
        return "0"
    decode = _is_small_decode(limits, kv_heads) if limits.queries else "0"
    prefill = _is_small_prefill(q_heads) if limits.has_prefill else "0"
    is_plain = f"not num_splits and scale >= {SMALLEST_POSITIVE_SCALE}"
    return f"{is_plain} and sm_count >= {FEWEST_SMS} and (({decode}) if {short} else ({prefill}))"


def _suits_pairs(least_tokens: int, q_heads: int) -> str:
    is_long = f"min(total_q // batch, max_kv_len) >= {least_tokens}"
    fills_gpu = f"total_q * {q_heads} >= {PAIR_WAVES * LONG_ROWS} * sm_count"
    return f"{is_long} and {fills_gpu} and sm_count >= {FEWEST_SMS} and scale >= {SMALLEST_POSITIVE_SCALE}"


def entry_rules(
    *,
    q_heads: int,
    kv_heads: int,
    max_q_len: int | None,
    latent: bool,
    batch_invariant: bool | str,
    clusters: ClusterLimits | None,
    pairs_from: int | None,
) -> dict[str, str]:
    """Return a formula for each field of `Variant`. The arguments but the last two are the spec's."""
    short_tokens = SHORT_ROWS // whole_group(q_heads // kv_heads)
    short = "1" if latent else f"min(max_q_len, total_q // batch) <= {short_tokens}"
    if batch_invariant == "tokens":  # its long and short entries give the same bits
        split = "0"
    elif batch_invariant:  # the entry decides a sequence's bits, so no shape may choose it
        short = "1" if latent or (max_q_len is not None and max_q_len <= short_tokens) else "0"
        split = "1"
    else:
        # Few items leave SMs idle, and in a ragged batch one item may have most of the keys.
        may_idle = f"total_q * {q_heads} < {2 * LONG_ROWS} * sm_count or total_q != batch * max_q_len"
        long_pays = f"({may_idle}) and max_kv_len >= max({SPLIT_LONG_FROM}, 2 * max_q_len)"
        pays = f"max_kv_len >= {SPLIT_SHORT_FROM} if {short} else {long_pays}"
        split = f"return_partials or (num_splits > 1 if num_splits else ({pays}))"
    in_clusters = _suits_clusters(clusters, short, q_heads, kv_heads)
    in_pairs = f"{_suits_pairs(pairs_from, q_heads)} and not ({split})" if pairs_from and not latent else "0"
    return {
        "short_queries": short,
        "split_keys": split if in_clusters == "0" else f"({split}) and not ({in_clusters})",
        "in_clusters": in_clusters,
        "in_pairs": in_pairs,
        "positive_scale": f"scale >= {SMALLEST_POSITIVE_SCALE}",
        "ragged_keys": "ragged_keys",
    }

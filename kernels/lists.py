"""The declarations of lists of keys: blocks for `attention`, and tokens for `mla_decode`."""

from __future__ import annotations

from collections.abc import Iterator

from attnc.runtime.signature import Array, Declaration, Extent, Lists, Refusal

MOST_LISTED = 2**29  # tokens in one list. Places along two of them are 32-bit
BLOCK_LISTS = ("key_blocks", "full_blocks")
TOKEN_LISTS = ("indices", "extra_indices")
EXTRA = "extra_"  # starts the names of a second cache's arrays
COUNTS = {
    "key_blocks": "key_block_counts",
    "full_blocks": "full_block_counts",
    "indices": "index_lens",
    "extra_indices": "extra_index_lens",
}


def block_lists(block_size: tuple[int, int], by_head: bool, with_full_blocks: bool) -> Lists:
    entries = BLOCK_LISTS[: 1 + with_full_blocks]
    return Lists(entries, tuple(map(COUNTS.__getitem__, entries)), block_size[1], block_size[0], by_head)


def token_lists(extra_page_size: int | None) -> Lists:
    entries = TOKEN_LISTS if extra_page_size else TOKEN_LISTS[:1]
    second = {"second_pool": EXTRA, "second_page_size": extra_page_size} if extra_page_size else {}
    return Lists(entries, tuple(map(COUNTS.__getitem__, entries)), follow_rows=True, **second)  # type: ignore[arg-type]


def _integers(name: str, extents: tuple[Extent, ...], when: str = "1") -> Array:
    return Array(name, name, ("i32", "i64"), extents, when=when, remedy=", or i64")


def declarations(lists: Lists, q_heads: int, kv_heads: int, ragged: bool) -> Iterator[Declaration]:
    """They follow those of the queries."""
    implied, first = Extent(1, given="never"), lists.entries[0]
    rows = counted = Extent("batch", given="broadcast"), Extent("list_heads"), Extent("list_rows")
    if lists.follow_rows:
        rows = implied if ragged else Extent("batch"), implied, Extent("tokens")
        counted = rows if ragged else (*rows[:2], Extent("tokens", given="broadcast"))
    for entries, counts in zip(lists.entries, lists.counts, strict=True):
        yield _integers(entries, (*rows, Extent("n" if entries == first else None)))
        yield _integers(counts, counted, when=f"has_{counts}")
        too_long = f"a list may name at most {MOST_LISTED} keys: slice it"
        yield Refusal(f"{entries}_size3 * {lists.block} > {MOST_LISTED}", too_long, about=entries)
    if lists.follow_rows:
        return
    heads = sorted({1, kv_heads, q_heads if lists.by_head else 1}, reverse=True)
    remedy = "" if lists.by_head or q_heads == kv_heads else ", or compile with shared_blocks=False"
    yield Refusal(
        " and ".join(f"list_heads != {count}" for count in heads),
        f"give [batch, heads, query blocks, n], with {' or '.join(map(str, heads))} heads{remedy}",
        about=first,
    )
    if not ragged:  # the lengths of a ragged batch are on the device
        needed = f"cdiv(tokens, {lists.other_block})"
        message = f"{{}} queries are {{}} blocks of {lists.other_block}: give a list for each"
        yield Refusal(f"list_rows < {needed}", message, ("tokens", needed), first)

"""What is compiled in, and what picks a kernel's entries. A spec's calls keep to one or two entries."""

from __future__ import annotations

from random import Random

from attnc.dtypes import OUTPUT_DTYPES
from attnc.kernels.formats import KV_FORMATS
from attnc.kernels.latent import FORMATS, FORMATS_OF_512, find_format

from ...verify.programs import HALVE_DEPTHS, MERGEABLE
from ...verify.storage import PADDING_TOKENS
from ...verify.variants import MASKS, SCORES
from .options import Draw, pick, sometimes, spec_option

MOST_QUERIES = {"one": 1, "few": 8, "many": 5000}


@spec_option
def cache(draw: Draw, random: Random) -> str | None:
    """A format makes it MLA decode."""
    return sometimes(random, 0.22, *FORMATS, *FORMATS_OF_512)


@spec_option
def quantized_q(draw: Draw, random: Random) -> bool:
    return draw.cache == "fp8_token" and random.random() < 0.5


@spec_option
def on_sm_80(draw: Draw, random: Random) -> bool:
    return random.random() < 0.1


@spec_option
def dtype(draw: Draw, random: Random) -> str | None:
    return None if draw.cache else pick(random, {"bf16": 4, "f16": 3, "e4m3": 1.5, "f32": 1})


@spec_option
def kv_dtype(draw: Draw, random: Random) -> str | None:
    if draw.kv_format:
        return KV_FORMATS[draw.kv_format].array_dtype
    return "e4m3" if draw.dtype in ("bf16", "f16") and random.random() < 0.35 else draw.dtype


@spec_option
def kv_format(draw: Draw, random: Random) -> str | None:
    return sometimes(random, 0.25 * (draw.dtype not in (None, "f32")), *KV_FORMATS)


@spec_option
def fp8_mma(draw: Draw, random: Random) -> bool:
    """A call drops it on a target that has no such MMAs."""
    return (draw.dtype, draw.kv_dtype) == ("e4m3", "e4m3") and random.random() < 0.7


@spec_option
def out_dtype(draw: Draw, random: Random) -> str | None:
    return None if draw.cache else sometimes(random, 0.3, *OUTPUT_DTYPES, "e4m3")


@spec_option
def kv_heads(draw: Draw, random: Random) -> int:
    return 1 if draw.cache else pick(random, {1: 3, 2: 4, 3: 2, 8: 1})


@spec_option
def heads(draw: Draw, random: Random) -> int:
    if draw.cache:
        return random.choice((16, 32, 64, 128, random.randint(1, 128), random.randint(1, 128)))
    groups = (1, 1, 2, 3, 4, 4, 5, 6, 7, 8, 12, 16, 71)
    return int(draw.kv_heads) * random.choice([group for group in groups if group * draw.kv_heads <= 128])


def _any_depth(draw: Draw, random: Random) -> int:
    form = KV_FORMATS.get(draw.kv_format)
    step = 16 if form or "e4m3" in (draw.kv_dtype, draw.out_dtype) else 8
    step *= (4 if form.interleaves else 2) if form and form.block else 1
    depth = random.choice(
        (64, 128, 128, 256, 512, *(random.randrange(step, top, step) for top in (129, 257, 513)))
    )
    return depth - 256 if draw.fp8_mma and depth > 256 else depth


@spec_option
def depth(draw: Draw, random: Random) -> int:
    if not draw.cache:
        return _any_depth(draw, random)
    form = find_format(draw.cache)
    return sometimes(random, 0.2 * (not form.is_bytes), 320, 512) or form.head_dim


@spec_option
def v_depth(draw: Draw, random: Random) -> int:
    if draw.cache:
        return 256 if draw.depth == 320 else 512
    return sometimes(random, 0.25, _any_depth(draw, random)) or draw.depth


@spec_option
def page_size(draw: Draw, random: Random) -> int | None:
    form = KV_FORMATS.get(draw.kv_format)
    is_paged = draw.cache or (form and (form.interleaves or form.holds_scales))
    size = sometimes(random, 1 if is_paged else 0.5, 1, 16, 16, 48, 64, 256, 1024, random.randint(2, 130))
    return size + -size % 4 if size and form and form.interleaves else size


@spec_option
def ragged(draw: Draw, random: Random) -> bool:
    return random.random() < 0.4


@spec_option
def ragged_keys(draw: Draw, random: Random) -> bool:
    return not draw.page_size and random.random() < (0.8 if draw.ragged else 0.15)


@spec_option
def mask(draw: Draw, random: Random) -> str | None:
    return pick(random, {None: 4, **dict.fromkeys(MASKS, 1), "causal": 5})


@spec_option
def score(draw: Draw, random: Random) -> str | None:
    return sometimes(random, 0.35, *SCORES)


@spec_option
def program(draw: Draw, random: Random) -> str | None:
    names = [name for name in MERGEABLE if draw.depth % 16 == 0 or name not in HALVE_DEPTHS]
    return sometimes(random, 0.2 * (not draw.cache), *names)


@spec_option
def block_size(draw: Draw, random: Random) -> tuple[int, int] | None:
    queries, keys = (random.choice((1, 16, 64, 128, 128, 256, random.randint(2, 300))) for _ in range(2))
    return sometimes(random, 0.2 * (not draw.cache), (queries, keys))


@spec_option
def list_heads(draw: Draw, random: Random) -> int | None:
    return draw.block_size and random.choice((1, draw.kv_heads, draw.heads))  # type: ignore[no-any-return]


@spec_option
def shared_blocks(draw: Draw, random: Random) -> bool:
    return draw.list_heads not in (None, draw.heads) and random.random() < 0.7


@spec_option
def indices(draw: Draw, random: Random) -> str | None:
    """A function's arrays cover a sequence's positions, and not the pool's slots."""
    kinds = ("positions",) if draw.mask or draw.score else ("positions", "slots", "slots")
    return sometimes(random, 0.4 * bool(draw.cache), *kinds)


@spec_option
def extra_page_size(draw: Draw, random: Random) -> int | None:
    return sometimes(random, 0.4 * (draw.indices == "slots"), 2, 61, 64)


@spec_option
def named_tables(draw: Draw, random: Random) -> bool:
    """The functions' arrays come in `tables=`, and are not captured."""
    return random.random() < 0.5


@spec_option
def sinks(draw: Draw, random: Random) -> bool:
    return random.random() < 0.35


@spec_option
def dropout(draw: Draw, random: Random) -> bool:
    return not draw.cache and random.random() < 0.12


@spec_option
def batch_invariant(draw: Draw, random: Random) -> bool | str:
    chance = random.random()
    return "tokens" if chance < 0.06 else chance < 0.15


@spec_option
def compiled(draw: Draw, random: Random) -> bool:
    """Calls go to `attnc.compile`'s kernel, and not to `attention` or `mla_decode`."""
    return random.random() < 0.5


@spec_option
def queries(draw: Draw, random: Random) -> str:
    """A key of MOST_QUERIES."""
    return pick(random, {"one": 2, "few": 3, "many": 1 if draw.cache else 5})


@spec_option
def max_q_len(draw: Draw, random: Random) -> int | None:
    most = MOST_QUERIES[draw.queries]
    return sometimes(random, 0.6 * draw.compiled, 1 if most == 1 else most + PADDING_TOKENS)


@spec_option
def splitting(draw: Draw, random: Random) -> str:
    return pick(random, {"never": 2, "always": 4, "by default": 3})


@spec_option
def in_pairs(draw: Draw, random: Random) -> bool:
    """No drawn call is long enough for that entry. So where a kernel has it, it is given its schedule."""
    return bool(draw.compiled and draw.splitting != "always" and random.random() < 0.7)


@spec_option
def positive_scale(draw: Draw, random: Random) -> bool:
    return random.random() < 0.88

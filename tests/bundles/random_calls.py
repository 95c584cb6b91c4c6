"""Random calls of a kernel, on arrays with no memory."""

import math
from types import SimpleNamespace

from attnc.dtypes import ELEMENT_BYTES
from attnc.kernels.latent import find_format
from attnc.runtime.arrays import dense_strides
from attnc.runtime.formulas import evaluator

from .c_interface import Ghost


class Drawer:
    def __init__(self, random, device, first=0):
        self.random, self._device, self._count = random, device, first

    def size(self, most):
        """Every magnitude is as likely, and one in thirty is 0."""
        return 0 if self.random.random() < 1 / 30 else int((most + 1) ** self.random.random())

    def maybe(self, chance=0.5):
        return self.random.random() < chance

    def array(self, dtype, *shape, tiled=False, dense=False):
        self._count += 1
        random, strides = self.random, None
        unit = 16 // ELEMENT_BYTES[dtype] if tiled else 1
        if not dense and shape and self.maybe():
            order = random.sample(range(len(shape) - tiled), len(shape) - tiled) + [len(shape) - 1] * tiled
            padded = [shape[axis] + unit * random.randint(0, 1) for axis in order]
            strides = [dense_strides(padded)[order.index(axis)] for axis in range(len(shape))]
            if tiled:  # frameworks leave any stride on an axis of one
                strides = [random.randint(0, 99) if size == 1 else step for size, step in zip(shape, strides)]
            if math.prod(padded) * ELEMENT_BYTES[dtype] >= 2**30:
                strides = None
        address = (self._count << 40) + unit * ELEMENT_BYTES[dtype] * random.randint(0, 99)
        return Ghost(dtype, shape, address, strides and tuple(strides), self._device)

    def integers(self, *shape):
        return self.array(self.random.choice(("i32", "i64")), *shape)

    def scale(self, heads, *by_sequence):
        shape = self.random.choice([None, None, (heads,), (1,), (), *by_sequence])
        return self.random.choice([None, 0.37]) if shape is None else self.array("f32", *shape)


def _spec_of(kernel):
    """What a kernel was compiled for, which a loaded one keeps only as declarations."""
    signature = kernel._entries.signature
    arrays, queries, keys = {array.name: array for array in signature.arrays}, *signature.axes.values()
    longest = next(each.value for each in signature.declarations if getattr(each, "name", "") == "max_q_len")
    depths = {name: array.extents[-1].size for name, array in arrays.items() if array.tiled}
    return SimpleNamespace(
        q_heads=queries.heads,
        kv_heads=keys.heads,
        ragged=bool(queries.starts),
        page_size=keys.page_size,
        lists=keys.lists,
        has_page_table=any(x.name == "page_table" for x in signature.arrays),
        max_q_len=evaluator(longest)({"tokens": 20_000})[0],
        head_dim=depths["q"],
        k_width=depths["k"],
        scale_counts={name: x.extents[-1].size for name, x in arrays.items() if name.endswith("block_scale")},
        has_opaque_pages=arrays["k"].opaque,
        v_head_dim=depths.get("v"),
        out_depth=depths["out"],
        dtype=arrays["q"].dtypes[0],
        kv_dtype=arrays["k"].dtypes[0],
        out_dtype=arrays["out"].dtypes[0],
        sinks="sinks" in arrays,
        dropout="dropout_seed" in arrays,
        has_lse="lse" in arrays,
        reads_v="v" in kernel._trace.operands,
    )


def random_call(random, kernel, device=0):
    """The arguments are Python's, but `lse` is an array, as in C."""
    draw, spec = Drawer(random, device), _spec_of(kernel)
    form = kernel._entries.cache_format and find_format(kernel._entries.cache_format)
    batch, q_len, kv_len = draw.size(300), draw.size(spec.max_q_len), draw.size(100_000)
    tokens = (draw.size(max(batch * q_len, 1)),) if spec.ragged else (batch, q_len)
    call = {
        "q": draw.array(spec.dtype, *tokens, spec.q_heads, spec.head_dim, tiled=True),
        "out": draw.array(spec.out_dtype, *tokens, spec.q_heads, spec.out_depth, tiled=True),
        "scale": random.choice([0.1, 0.1, 0.0, -0.3, 1e-31, *[None] * (not form)]),
        "num_splits": random.choice([None, None, 1, 2, 7]),
        "sinks": draw.array("f32", spec.q_heads) if spec.sinks else None,
    }
    by_sequence = [] if form else [(batch, spec.q_heads), (batch, spec.kv_heads), (1, spec.q_heads)]
    call["q_scale"] = draw.scale(spec.q_heads, *by_sequence) if spec.dtype == "e4m3" else None
    if spec.out_dtype == "e4m3" and draw.maybe():
        call["out_scale"] = draw.array("f32", *random.choice([(), (spec.q_heads,), *by_sequence]))
    if draw.maybe():
        call["max_q_len"] = max(q_len, 1) + random.choice([0, 5])
    if spec.dropout and draw.maybe(0.8):
        call |= {"dropout_p": random.random(), "dropout_seed": draw.array("i64", 2)}
    if spec.has_lse and draw.maybe():
        call["lse"] = draw.array("f32", *tokens[:-1], spec.q_heads, tokens[-1], dense=True)
    if spec.ragged:
        call["cu_seqlens_q"] = draw.integers(batch + 1)
    elif not form and draw.maybe():
        call["q_lens"] = draw.integers(batch)
    for name in ("q_offset", "kv_offset"):
        call[name] = random.choice([None, None, 0, -5, 1000, draw.integers(batch), draw.integers()])
    tables = {source.name: source for source in kernel._trace.sources.values()}
    if tables:
        call["tables"] = {
            name: draw.array(source.dtype, *(draw.size(50) for _ in range(source.ndim)))
            for name, source in tables.items()
        }
    keys = (batch, kv_len)
    if spec.page_size:
        keys = (draw.size(10_000), spec.page_size)
        call["page_table"] = draw.integers(batch, -(-kv_len // spec.page_size))
    call |= _latent_cache(draw, form, keys, batch) if form else _cache(draw, spec, keys, batch, tokens)
    return call | (_lists(draw, spec, form, tokens) if spec.lists else {})


def _lists(draw, spec, form, tokens):
    lists, call = spec.lists, {}
    if not form:
        rows = tokens[0], draw.random.choice((1, spec.kv_heads)), -(-tokens[1] // lists.other_block)
        return {"key_blocks": draw.integers(*rows, draw.size(300))}
    for entries, counts in zip(lists.entries, lists.counts):
        call[entries] = draw.integers(*tokens, draw.size(3000))
        call[counts] = draw.integers(*tokens) if draw.maybe() else None
    if lists.second_pool:
        shape = draw.size(1000), lists.second_page_size, form.width
        call["extra_kv_cache"] = draw.array("u8", *shape, tiled=True, dense=True)
    return call if spec.has_page_table else call | {"page_table": None, "kv_lens": None}


def _cache(draw, spec, keys, batch, tokens):
    call = {}
    if spec.ragged and not spec.page_size and draw.maybe(0.7):
        keys = tokens if draw.maybe() else (keys[1],)
        if keys != tokens or draw.maybe():
            call["cu_seqlens_k"] = draw.integers(batch + 1)
    elif draw.maybe(0.7):
        call[draw.random.choice(("kv_lens", "cache_lens"))] = draw.integers(batch)
    for name, depth in (("k", spec.k_width), ("v", spec.v_head_dim)):
        rows, is_quantized = (*keys, spec.kv_heads), ELEMENT_BYTES[spec.kv_dtype] == 1
        call[name] = draw.array(spec.kv_dtype, *rows, depth, tiled=True, dense=spec.has_opaque_pages)
        call[f"{name}_scale"] = draw.scale(spec.kv_heads, (batch, spec.kv_heads)) if is_quantized else None
        if count := spec.scale_counts.get(f"{name}_block_scale"):
            call[f"{name}_block_scale"] = draw.array(
                draw.random.choice(("e4m3", "u8")), *rows, count, tiled=True
            )
    return call if spec.reads_v or draw.maybe() else call | {"v": None}


def _latent_cache(draw, form, keys, batch):
    dtype = form.dtype if form.rotary_at is None else draw.random.choice(("u8", "i8", "e4m3"))
    scales = draw.array("f32", *keys, form.token_scales) if form.has_scale_array else None
    return {
        "kv_cache": draw.array(
            dtype, *keys, *[1] * draw.maybe(), form.width, tiled=True, dense=form.scales_end_page
        ),
        "kv_lens": draw.integers(batch),
        "kv_scale": draw.scale(1) if form.has_one_scale else scales,
    }

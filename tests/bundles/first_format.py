"""A bundle of format 1, as the first release built it, and a call of it."""

import tarfile
from pathlib import Path

import numpy as np

from attnc.commands.verify.scenario import expected_for
from attnc.commands.verify.variants import built_in

from ..support.inputs import sequences

FOLDER = Path(__file__).with_name("format_1")
BIAS = np.random.default_rng(0).standard_normal((4, 7), np.float32)


def unpack(destination, archive_name="bundle", name="format_1", folder=FOLDER):
    with tarfile.open(folder / f"{archive_name}.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (destination / member.name).parent.mkdir(parents=True, exist_ok=True)
            (destination / member.name).write_bytes(archive.extractfile(member).read())
    return destination / name


def call():
    """Return the arguments, and the reference's result."""
    fields = {"heads": 4, "kv_heads": 2, "page_size": 16, "fp8_scales": "head", "sinks": True}
    arguments = sequences([2, 2], [150, 9], **fields, mask="causal")
    expected = expected_for(arguments | {"score": built_in(None, lambda s, b, h, q, k: s + BIAS[h, k % 7])})
    del arguments["mask"]
    return arguments | {"tables": {"bias": BIAS}}, expected

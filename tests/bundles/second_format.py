"""A bundle of format 2, whose program reads an array of its own and has two outputs, with its backward pass.

`python -m tests.bundles.second_format` stores it again. Do that only while no release has written format 2.
"""

import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

from attnc._build import build as build_bundles
from attnc.commands.spec_files import load_specs
from attnc.commands.verify.programs import PROGRAMS
from attnc.commands.verify.scenario import expected_for

from ..support.inputs import sequences
from . import first_format

FOLDER = Path(__file__).with_name("format_2")
TARGETS = ("sm_90a",)
FIELDS = {"heads": 4, "kv_heads": 2, "dtype": "f16", "mask": "causal"}


def unpack(destination):
    return first_format.unpack(destination, name=FOLDER.name, folder=FOLDER)


def build(destination, targets):
    ((path, _),) = build_bundles(load_specs(str(FOLDER / "specs.py")), targets, destination, jobs=1)
    return path


def call():
    """Return the arguments, and the reference's result for each output."""
    gated, largest = (sequences([2, 2], [150, 9], **FIELDS, program=name) for name in ("gated", "largest"))
    expected = expected_for(gated), expected_for(largest, output=1)
    tables, _ = gated.pop("program").tables, gated.pop("mask")
    return gated | {"tables": tables, "num_splits": 2}, expected


def scenario():
    """Return arguments from which the reference can make its gradients."""

    def both(*given):
        return PROGRAMS["gated"](*given), PROGRAMS["largest"](*given)[1]

    arguments = sequences([2, 1], [70, 9], **FIELDS, program="gated", traps=False)
    return arguments | {"program": replace(arguments["program"], function=both)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(FOLDER / "bundle.tar.xz", "w:xz") as archive:
        for file in sorted(filter(Path.is_file, build(scratch, TARGETS).rglob("*"))):
            member = tarfile.TarInfo(file.relative_to(scratch).as_posix())
            member.size = file.stat().st_size
            with file.open("rb") as contents:
                archive.addfile(member, contents)

"""The stored result of tuning one entry: a JSON file, which every later release must open.

A file that lacks a schedule field gets that field's default, so a new field needs nothing here if its default
is the old behaviour. Any other change to a field, to the name of a step or an entry, or to `identity` needs a
new FORMAT and a function in UPGRADES. The files in tests/tune/format_1 fail a test until it has one.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any

from attnc.compiler.schedule import Schedule
from attnc.errors import ArgumentError, Error

from .identity import Samples

FORMAT = 1
# Each turns the data of the format that is its key into that of the next.
UPGRADES: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {}
_KIND = "attnc tuned schedule"


@dataclass(frozen=True)
class Record:
    key: dict[str, Any]
    samples: Samples
    schedule: Schedule | None  # None if the default won
    default: Schedule  # what the candidates were compared with
    date: datetime  # of the records for one entry, the latest counts
    notes: dict[str, Any]  # for people: the spec's name, the workloads, the GPU and the times

    def to_text(self) -> str:
        data = {
            "kind": _KIND,
            "format": FORMAT,
            "date": self.date.isoformat(),
            "notes": self.notes,
            "key": self.key,
            "schedule": self.schedule and asdict(self.schedule),
            "default": asdict(self.default),
            "samples": self.samples,
        }
        return "{\n" + ",\n".join(f' "{name}": {json.dumps(value)}' for name, value in data.items()) + "\n}\n"

    @staticmethod
    @lru_cache(maxsize=1024)  # each entry of each kernel reads the whole store
    def from_text(text: str | bytes) -> Record:
        try:
            data = _upgraded(json.loads(text))
            date = datetime.fromisoformat(data["date"])
            if date.tzinfo is None:
                raise ValueError("its date has no time zone")
            return Record(
                dict(data["key"]),
                [None if sample is None else float(sample) for sample in data["samples"]],
                None if data["schedule"] is None else Schedule.from_data(data["schedule"]),
                Schedule.from_data(data["default"]),
                date,
                dict(data["notes"]),
            )
        except Error:
            raise
        except KeyError as error:
            raise ArgumentError(f"it is damaged: it lacks {error}") from None
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise ArgumentError(f"it is damaged: {error}") from None


def _upgraded(data: Any) -> dict[str, Any]:
    if not isinstance(data, dict) or data.get("kind") != _KIND:
        raise ArgumentError("`attnc tune` did not write it")
    if data["format"] > FORMAT:
        raise ArgumentError(
            f"it has format {data['format']}, and this attnc reads up to {FORMAT}; upgrade attnc"
        )
    for version in range(data["format"], FORMAT):
        data = UPGRADES[version](data)
    return dict(data)

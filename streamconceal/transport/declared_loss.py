"""Parse and apply the losses declared in a `--loss-map` file. docs/loss-maps.md specifies the format."""

import json
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from streamconceal.bitstream.fragment import FragmentEnd
from streamconceal.errors import InputError
from streamconceal.transport.model import PTS_PERIOD, Fragment, Loss, LossCause, RecoverySource

FORMAT_VERSION = 1
MAX_LOSS_MAP_BYTES = 64 << 20


class BlockRun(NamedTuple):
    """A run of 16x16 blocks in raster order."""

    first_block: int
    block_count: int


class Replay(NamedTuple):
    """A byte range of a transport stream whose packets duplicate those before or after it."""

    start: int
    end: int
    verbatim_pids: set[int]
    """The PIDs whose copies are known to be identical, so that their continuity counters need no reset."""
    bounds_by_pid: dict[int, tuple[int, int]]
    """The (start, end) of each PID whose duplicate packets have other bounds."""


@dataclass(frozen=True)
class DeclaredLosses:
    ranges: list[Loss] = field(default_factory=list)
    """Sorted, disjoint byte ranges. A range of size 0 marks bytes that are missing at its offset."""
    by_pts: dict[int, list[BlockRun]] = field(default_factory=dict)
    by_picture: dict[int, list[BlockRun]] = field(default_factory=dict)
    replays: list[Replay] = field(default_factory=list)
    """Sorted, disjoint ranges that readers skip. They come from the TS index, not from the loss map."""
    recovered_packets: dict[RecoverySource, int] = field(default_factory=dict)
    """The numbers of lost packets that were restored when the input was prepared. They are not losses."""

    def find_replays(self, start: int, end: int) -> list[Replay]:
        """Return the replays that can contain a packet from offset `start` to `end`, inclusive."""
        # `bounds_by_pid` can extend beyond a replay, so its neighbors are included.
        first = bisect_left(self.replays, start, key=lambda replay: replay.end)
        last = bisect_left(self.replays, end + 1, key=lambda replay: replay.start)
        return self.replays[max(first - 1, 0) : last + 1]

    def find_overlapping(self, start: int, end: int) -> list[Loss]:
        first = bisect_left(self.ranges, start, key=lambda loss: loss.offset + loss.size)
        last = bisect_left(self.ranges, end, key=lambda loss: loss.offset)
        return [loss for loss in self.ranges[first:last] if not loss.size or loss.offset + loss.size > start]

    def split_fragments(self, fragments: Iterable[Fragment]) -> Iterator[Fragment | Loss]:
        """Remove the declared ranges from `fragments`, whose data must be contiguous bytes of the input."""
        for fragment in fragments:
            start, data, end, consumed_size = fragment.offset, fragment.data, fragment.end, 0
            for loss in self.find_overlapping(start, start + len(data)):
                yield replace(
                    fragment,
                    data=data[consumed_size : max(loss.offset - start, consumed_size)],
                    end=FragmentEnd.OPEN,
                )
                if loss.offset >= start:
                    yield loss
                consumed_size = min(loss.offset + loss.size - start, len(data))
                fragment = Fragment(
                    fragment.pid, fragment.codec, b"", start + consumed_size, follows_gap=True, is_raw=True
                )
            yield replace(fragment, data=data[consumed_size:], end=end)


def _get_integer(entry: dict[str, Any], key: str, location: str, default: int | None = None) -> int:
    value = entry.get(key, default)
    # Spreadsheets and data frames write integers as floats, such as 1200.0.
    value = int(value) if type(value) is float and value.is_integer() else value
    if type(value) is not int or value < 0:
        raise ValueError(f'{location} needs "{key}" as a non-negative integer, got {value!r:.40}')
    return value


def _iter_entries(
    document: dict[str, Any], name: str, keys: set[str]
) -> Iterator[tuple[dict[str, Any], str]]:
    entries = document.get(name, [])
    if not isinstance(entries, list):
        raise ValueError(f'"{name}" must be a list, got {type(entries).__name__}')
    for index, entry in enumerate(entries):
        location = f"{name}[{index}]"
        if not isinstance(entry, dict) or entry.keys() - keys:
            raise ValueError(f"{location} must be an object with only the keys {', '.join(sorted(keys))}")
        yield entry, location


def _merge_ranges(ranges: list[tuple[int, int]]) -> list[Loss]:
    merged: list[Loss] = []
    for offset, size in sorted(ranges):
        if merged and offset <= merged[-1].offset + merged[-1].size:
            merged[-1] = replace(merged[-1], size=max(merged[-1].size, offset + size - merged[-1].offset))
        else:
            merged.append(Loss(LossCause.LISTED, offset, size))
    return merged


def _build_object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in members:
        if key in values:
            raise ValueError(f"the key {key!r:.40} is repeated in one object")
        values[key] = value
    return values


def parse_loss_map(text: bytes) -> DeclaredLosses:
    """Parse the JSON document `text`. Raise ValueError if it is invalid."""
    document = json.loads(text, object_pairs_hook=_build_object)
    if not isinstance(document, dict) or "version" not in document:
        raise ValueError(f'the document must be a JSON object with "version": {FORMAT_VERSION}')
    if document["version"] != FORMAT_VERSION:
        raise ValueError(f"version must be {FORMAT_VERSION}, got {document['version']!r}")
    if unknown := document.keys() - {"version", "byte_ranges", "macroblocks"}:
        raise ValueError(f"unknown key {min(unknown)!r}")
    ranges = _iter_entries(document, "byte_ranges", {"offset", "length"})
    declared_losses = DeclaredLosses(
        _merge_ranges(
            [
                (
                    _get_integer(range_entry, "offset", range_location),
                    _get_integer(range_entry, "length", range_location),
                )
                for range_entry, range_location in ranges
            ]
        )
    )
    for entry, location in _iter_entries(document, "macroblocks", {"pts", "picture", "first", "count"}):
        block_run = BlockRun(_get_integer(entry, "first", location), _get_integer(entry, "count", location))
        if ("pts" in entry) == ("picture" in entry):
            raise ValueError(f'{location} needs either "pts" or "picture"')
        if "pts" in entry:
            declared_losses.by_pts.setdefault(_get_integer(entry, "pts", location) % PTS_PERIOD, []).append(
                block_run
            )
        else:
            declared_losses.by_picture.setdefault(_get_integer(entry, "picture", location), []).append(
                block_run
            )
    return declared_losses


def read_loss_map(path: Path | None) -> DeclaredLosses:
    if path is None:
        return DeclaredLosses()
    try:
        with path.open("rb") as file:
            text = file.read(MAX_LOSS_MAP_BYTES + 1)
        if len(text) > MAX_LOSS_MAP_BYTES:
            raise ValueError(f"the file size is above the limit of {MAX_LOSS_MAP_BYTES >> 20} MiB")
        return parse_loss_map(text)
    except OSError as error:
        raise InputError(f"cannot read the loss map {path}: {error.strerror}") from error
    except json.JSONDecodeError as error:
        raise InputError(f"the loss map {path} is not JSON: {error}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot use the loss map {path}: {error}") from error

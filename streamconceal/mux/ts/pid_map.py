"""Assign output PIDs that remain constant when the input's PIDs change, as after a failover."""

from collections.abc import Collection
from itertools import count

from streamconceal.transport.ts.descriptors import get_audio_codec, is_teletext
from streamconceal.transport.ts.packetizer import DEFAULT_PMT_PID
from streamconceal.transport.ts.psi import Programme


def find_unused_pid(preferred_pid: int | None, used_pids: Collection[int]) -> int:
    if preferred_pid is not None and preferred_pid not in used_pids:
        return preferred_pid
    return next(pid for pid in count(DEFAULT_PMT_PID) if pid not in used_pids)


def _classify_stream(programme: Programme, pid: int) -> object:
    if programme.video and pid == programme.video[0]:
        return "video"
    return programme.stream_types[pid], get_audio_codec(programme, pid), is_teletext(programme, pid)


class PidMap:
    """A stream that replaces one of the same type takes its output PID, so that receivers need not retune."""

    def __init__(self) -> None:
        self._streams: dict[tuple[int, object], int] = {}
        """The output PID of each stream, by its input PID and type."""

    def update(self, programme: Programme) -> dict[int, int]:
        """Return the output PID of each stream of `programme`, by input PID."""
        streams = [(pid, _classify_stream(programme, pid)) for pid in programme.stream_types]
        removed = {stream: pid for stream, pid in self._streams.items() if stream not in streams}
        output_pids = {stream: self._streams[stream] for stream in streams if stream in self._streams}
        for stream in streams:
            replaced = next((candidate for candidate in removed if candidate[1] == stream[1]), None)
            if replaced and stream not in output_pids:
                output_pids[stream] = removed.pop(replaced)
        for stream in streams:
            if stream not in output_pids:
                output_pids[stream] = find_unused_pid(stream[0], output_pids.values())
        self._streams = output_pids
        return {stream[0]: output_pids[stream] for stream in streams}

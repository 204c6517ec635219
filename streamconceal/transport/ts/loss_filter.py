"""Select the losses that affect one programme of a multiplex."""

from collections import deque
from collections.abc import Iterable

from streamconceal.transport.model import Loss, LossCause
from streamconceal.transport.ts.packets import PacketBatch, read_pids
from streamconceal.transport.ts.psi import Programme

_MAX_ERROR_OFFSETS = 1 << 12


def _collect_pids(programme: Programme) -> set[int | None]:
    return {*programme.stream_types, programme.pmt_pid}


class LossFilter:
    def __init__(self) -> None:
        self._selected_pids: set[int | None] = set()
        self._error_offsets: deque[int] = deque(maxlen=_MAX_ERROR_OFFSETS)
        """The offsets of recent packets with the error indicator, except those of other programmes."""

    def add_batch(self, batch: PacketBatch, selected: Programme, programmes: Iterable[Programme]) -> None:
        """Record `batch` before its losses are tested. `programmes` are all those of the multiplex."""
        self._selected_pids = _collect_pids(selected)
        if (has_error := batch.packets[:, 1] >= 0x80).any():
            # The PID of such a packet may be corrupt, so an unknown PID counts as the selected programme's.
            other_pids = set().union(*map(_collect_pids, programmes)) - self._selected_pids
            errors = zip(
                batch.offsets[has_error].tolist(), read_pids(batch.packets[has_error]).tolist(), strict=True
            )
            self._error_offsets.extend(offset for offset, pid in errors if pid not in other_pids)

    def is_selected(self, loss: Loss) -> bool:
        if not self._selected_pids:
            return True
        if loss.cause == LossCause.ERROR_BIT:
            return any(0 <= offset - loss.offset < loss.size for offset in self._error_offsets)
        return loss.pid is None or loss.pid in self._selected_pids

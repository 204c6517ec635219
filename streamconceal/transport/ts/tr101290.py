"""Count the first-priority errors of ETSI TR 101 290 (5.2.1) from a TS index."""

import numpy as np

from streamconceal.transport.model import LossCause
from streamconceal.transport.ts.index import TsIndex
from streamconceal.transport.ts.psi import PAT_PID

TABLE_INTERVAL = 0.5
# The standard leaves this interval to the user, and exempts streams with intermittent data.
PID_INTERVAL = 5.0
_CONTINUOUS_STREAM_TYPES = {0x01, 0x02, 0x03, 0x04, 0x0F, 0x11, 0x1B, 0x24, 0x81, 0x87}


def _count_timeouts(index: TsIndex, pid: int, max_interval: float, start: int, end: int) -> int:
    offsets = index.unit_starts[pid].select_range(start, end).offsets
    seconds = index.interpolate_seconds(np.concatenate([[start], offsets, [end]]))
    return 0 if seconds is None else int(np.count_nonzero(np.diff(seconds) > max_interval))


def count_first_priority_errors(index: TsIndex, size: int) -> dict[str, int]:
    sync_errors = [loss for loss in index.losses if loss.cause in (LossCause.LOST_SYNC, LossCause.ZERO_FILL)]
    # Two consecutive invalid sync bytes are a sync loss. No more are counted until sync is reacquired.
    sync_loss_count = sum(loss.size != index.stride for loss in sync_errors)
    # A PID is expected only while the PAT or a PMT lists it.
    pmt_error_count = sum(index.scrambled_counts[pid] for pid in index.psi_pids - {PAT_PID})
    pid_error_count = 0
    for pid, listings in index.listings.items():
        is_readable = index.is_clear(pid) or not index.packet_counts[pid]
        for start, end, programme in listings:
            if programme is None:
                pmt_error_count += _count_timeouts(index, pid, TABLE_INTERVAL, start, end or size)
            elif is_readable and programme.stream_types[pid] in _CONTINUOUS_STREAM_TYPES:
                pid_error_count += _count_timeouts(index, pid, PID_INTERVAL, start, end or size)
    return {
        "TS_sync_loss": sync_loss_count,
        "Sync_byte_error": len(sync_errors) + sync_loss_count,
        "PAT_error": _count_timeouts(index, PAT_PID, TABLE_INTERVAL, 0, size)
        + index.scrambled_counts[PAT_PID],
        "Continuity_count_error": index.continuity_error_count,
        "PMT_error": pmt_error_count,
        "PID_error": pid_error_count,
    }

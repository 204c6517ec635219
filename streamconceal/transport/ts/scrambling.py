"""Collect the runs of scrambled packets of each PID."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from streamconceal.transport.model import Loss, LossCause
from streamconceal.transport.ts.demuxer import ValidPackets
from streamconceal.transport.ts.packetizer import NULL_PID


class ScrambledRuns:
    def __init__(self, stride: int) -> None:
        self.losses: defaultdict[int, list[Loss]] = defaultdict(list)
        """One loss per run, by PID. A run ends at the next unscrambled payload of its PID."""
        self._stride = stride
        self._open_pids: set[int] = set()

    def add_packets(self, valid_packets: ValidPackets) -> None:
        _, offsets, pids, headers, _ = valid_packets
        has_payload, is_scrambled = headers[:, 3] & 0x10 != 0, headers[:, 3] >= 0x80
        for pid in {*np.unique(pids[is_scrambled]).tolist(), *self._open_pids} - {NULL_PID}:
            indices = np.flatnonzero((pids == pid) & has_payload)
            if not len(indices):
                continue
            edges = np.flatnonzero(np.diff(is_scrambled[indices], prepend=False, append=False))
            for start, stop in edges.reshape(-1, 2).tolist():
                is_continued = start == 0 and pid in self._open_pids
                run = (
                    self.losses[pid].pop()
                    if is_continued
                    else Loss(LossCause.SCRAMBLED, int(offsets[indices[start]]), pid=pid)
                )
                self.losses[pid].append(replace(run, size=run.size + (stop - start) * self._stride))
            self._open_pids.discard(pid)
            if is_scrambled[indices[-1]]:
                self._open_pids.add(pid)

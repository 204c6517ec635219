"""Replays input to a restarted decoder, so that a crash loses frames only up to the next key frame."""

from collections import deque
from dataclasses import replace
from itertools import chain, dropwhile
from typing import NamedTuple

from streamconceal.transport.model import Fragment

_MAX_BATCHES = 256


class Checkpoint(NamedTuple):
    """The byte offset and the parameter sets of the picture that the decoder is about to decode."""

    offset: int
    parameter_sets: bytes
    is_key_frame: bool = False


class ReplayBuffer:
    """The fragments of one input session that were sent to the decoder but not yet decoded.

    The decoder reads beyond the current picture, so the data lost in a crash may contain the next key frame.
    """

    def __init__(self) -> None:
        self._undecoded_batches: deque[list[Fragment]] = deque(maxlen=_MAX_BATCHES)
        self._checkpoint = Checkpoint(-1, b"")
        self._has_advanced = self._needs_parameter_sets = False

    def prepare_fragments(self, fragments: list[Fragment]) -> list[Fragment]:
        """Record and return the fragments to send.

        After a restart, prepend the parameter sets, because some senders transmit them only once.
        """
        if self._needs_parameter_sets and (
            fragments := list(dropwhile(lambda fragment: not fragment.payload_unit_start, fragments))
        ):
            fragments[0] = replace(fragments[0], data=self._checkpoint.parameter_sets + fragments[0].data)
            self._needs_parameter_sets = False
        if fragments:
            self._undecoded_batches.append(fragments)
        return fragments

    def set_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._has_advanced = checkpoint, True
        while self._undecoded_batches and self._undecoded_batches[0][-1].offset <= checkpoint.offset:
            self._undecoded_batches.popleft()

    def restart(self) -> list[Fragment]:
        """Return the fragments after the last checkpoint, and reset the buffer.

        Return none if no checkpoint was set since the last restart, because they may crash every decoder.
        """
        undecoded = chain.from_iterable(self._undecoded_batches) if self._has_advanced else ()
        replay_fragments = [fragment for fragment in undecoded if fragment.offset > self._checkpoint.offset]
        self._undecoded_batches.clear()
        self._has_advanced, self._needs_parameter_sets = False, True
        return replay_fragments

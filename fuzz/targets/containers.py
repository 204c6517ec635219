"""Fuzz target for the resynchronization of FLV files and the conversion of program streams."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress

from streamconceal.errors import InputError
from streamconceal.runtime.tasks import ignore_warning
from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.model import TS_PACKET_SIZE, Loss
from streamconceal.transport.program_stream.conversion import convert_program_stream
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.resync.flv import build_flv_view
from streamconceal.transport.ts.index import scan_packets
from tests.support.recorder_files import build_file, open_recording

MAX_LENGTH = 12 * 1024


def generate_seeds() -> Iterator[bytes]:
    for muxer, profile, audio in (
        ("flv", "h264", "aac"),
        ("mpeg", "mpeg2", "mp2"),
        ("dvd", "mpeg2", "pcm_dvd"),
    ):
        yield build_file(muxer, profile, audio, frame_count=6)[:MAX_LENGTH]


def _check_flv(recording: RandomAccessInput) -> None:
    """Assert that the view of the file is an intact FLV file."""
    recording.view = build_flv_view(recording)
    with open_recording(recording.read_corrected(0, recording.corrected_size)) as corrected:
        assert build_flv_view(corrected) is None


def _check_program_stream(recording: RandomAccessInput) -> None:
    """Assert that the result is a valid transport stream that contains the offset of every loss."""
    with tempfile.TemporaryFile() as file:
        losses = convert_program_stream(recording, file, ignore_warning)
        output = RandomAccessInput(file, DeclaredLosses())
        assert not any(isinstance(event, Loss) for event in scan_packets(output, TS_PACKET_SIZE))
        assert all(loss.offset < output.size for loss in losses)


def check(data: bytes) -> None:
    with open_recording(data) as recording, suppress(InputError):
        (_check_flv if data.startswith(b"FLV\1") else _check_program_stream)(recording)

"""Test that the scans retain little memory per frame when a recording has losses throughout."""

import pickle
import tracemalloc

from streamconceal.decode.crash_guard import CrashGuard
from streamconceal.files.indexed_input import IndexedInput
from streamconceal.runtime.progress import ignore_progress
from streamconceal.settings import Settings
from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.inputs import open_input
from tests.support.audio_streams import encode_audio_stream, get_audio_pes_packets
from tests.support.streams import drop_packets

SECONDS, FRAME_COUNT = 12, 300


def test_scans_retain_no_decoded_audio_and_compress_frame_records(tmp_path):
    clean = encode_audio_stream("mp2", seconds=SECONDS)
    lost_indices = [indices[1] for indices in get_audio_pes_packets(clean)[2:-2:40]]
    (tmp_path / "in").write_bytes(drop_packets(clean, lost_indices))
    with open_input(str(tmp_path / "in"), None, DeclaredLosses(), print) as source:
        indexed_input = IndexedInput(source, None, ignore_progress)
        [scan_result] = indexed_input.scan_tracks(Settings(quick=True), CrashGuard(), ignore_progress)
        indexed_input.scan_audio(Settings(), ignore_progress)
        [(_, segment)], [audio_scan] = scan_result.segments, indexed_input.audio_scans
    assert (len(segment.frames), len(audio_scan.gaps)) == (FRAME_COUNT, len(lost_indices))
    data = pickle.dumps((segment, audio_scan))
    tracemalloc.start()
    try:
        retained = pickle.loads(data)
        retained_size = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert retained_size < 200 * len(retained[0].frames)

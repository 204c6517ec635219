"""Tests that a loss adds no avoidable latency. The tests count events instead of measuring time."""

import io

from streamconceal.concealment.frame_copy import copy_nearest_reference
from streamconceal.decode.pipeline import Pipeline
from streamconceal.runtime.prefetch import prefetch
from streamconceal.transport.model import Fragment
from streamconceal.transport.sequential_reader import SequentialReader
from tests.support.streams import decode_frames, drop_packets, encode_stream, get_packets_by_picture


def record_events(data):
    """Return "read" for each picture start, "repair" for each concealment and each output frame's index."""
    events = []

    def iter_fragments():
        for event in SequentialReader(io.BytesIO(data)).iter_events():
            if isinstance(event, Fragment):
                events.extend(["read"] * event.payload_unit_start)
                yield event

    def conceal(job):
        events.append("repair")
        return copy_nearest_reference(job)

    def iter_frames():
        for frame in Pipeline(conceal).iter_frames(iter_fragments()):
            events.append(frame.index)
            yield frame

    assert len(list(prefetch(iter_frames(), 1))) > 40
    return events


def count_reads_before(events, index):
    return events[: events.index(index)].count("read")


def test_lost_non_reference_picture_does_not_wait_for_next_anchor():
    clean = encode_stream("h264")
    groups = get_packets_by_picture(clean)
    # The last B picture of a run in decoding order is not a reference, and an anchor follows it.
    index = next(n for n in range(12, 20) if groups[n + 1][0] < groups[n - 1][0] < groups[n][0])
    damaged = drop_packets(clean, groups[index])
    assert len(decode_frames(damaged)) == len(groups) - 1
    events, clean_events = record_events(damaged), record_events(clean)
    assert count_reads_before(events, index - 1) <= count_reads_before(clean_events, index - 1) + 1


def test_earlier_frames_are_output_before_repair():
    clean = encode_stream("h264")
    events = record_events(drop_packets(clean, get_packets_by_picture(clean)[16][1:2]))
    assert isinstance(events[events.index("repair") - 1], int)

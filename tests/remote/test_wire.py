"""Message parsing and serialization, without sockets."""

import tracemalloc

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamconceal.concealment.job import ConcealmentJob, ConcealmentResult, LookaheadData, Reference
from streamconceal.concealment.smooth_fill import downscale_loss_mask
from streamconceal.concealment.temporal.lookahead_channels import (
    LOOKAHEAD_CHANNEL_COUNT,
    MAX_LOOKAHEAD_PICTURES,
)
from streamconceal.errors import InputError
from streamconceal.options import Method, Mode
from streamconceal.remote.headers import JobOptions, parse_job, parse_result
from streamconceal.remote.limits import BrokerLimits
from streamconceal.remote.serialization import (
    describe_job,
    pack_job,
    pack_result,
    select_sent_rows,
    unpack_job,
    unpack_result,
)
from streamconceal.remote.wire import (
    Message,
    MessageType,
    ProtocolError,
    decode_message,
    make_error_message,
    to_exception,
)

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)
VALID_HEADER = {
    "v": 1,
    "type": "job",
    "id": 3,
    "planes": [[4, 4], [2, 2], [2, 2]],
    "bit_depth": 8,
    "references": [],
    "method": "auto",
    "mode": "live",
    "denoise": False,
    "interlaced": False,
    "all_lost": False,
    "hindsight": [],
    "deadline_ms": 40,
    "budget_ms": None,
    "picture_keys": [5],
    "cached_keys": [],
    "result_key": 6,
    "mask_rows": None,
    "omitted_rows": None,
}
VALID_PARTS = [bytes(2), bytes(16), bytes(4), bytes(4)]
ANY_VALUE = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=8,
)


def parse_parts(parts):
    return parse_job(decode_message(parts), BrokerLimits.max_bytes)


def encode_and_decode(message):
    return decode_message([bytes(part) for part in message.encode()])


def assert_valid_or_rejected(parts):
    try:
        header = parse_parts(parts)
    except ProtocolError as error:
        assert encode_and_decode(make_error_message(error.request_id, error.code, str(error))).get_string(
            "message"
        )
    else:
        job = unpack_job(decode_message(parts), header.layout)
        assert job.lost.shape == job.planes[0].shape == header.layout.plane_shapes[0]


@st.composite
def generate_jobs(draw):
    height, width, depth = draw(st.integers(1, 20)), draw(st.integers(1, 20)), draw(st.integers(8, 16))
    steps = draw(st.sampled_from([None, (1, 1), (1, 2), (2, 2), (1, 4), (4, 4)]))
    shapes = [(height, width)] + ([(-(-height // steps[0]), -(-width // steps[1]))] * 2 if steps else [])
    rng, dtype = np.random.default_rng(draw(st.integers(0, 99))), np.uint8 if depth == 8 else np.uint16

    def make_strided_planes():
        return [
            rng.integers(1 << depth, size=(rows, 2 * columns), dtype=dtype)[:, ::2]
            for rows, columns in shapes
        ]

    lost = rng.random((height, width)) < draw(st.sampled_from([0, 0.02, 0.5, 1]))
    lost[draw(st.integers(0, 20)) : draw(st.integers(0, 20))] = True
    references = [
        Reference(make_strided_planes(), time)
        for time in draw(st.lists(st.sampled_from([-2, -0.01, 1.5]), max_size=4))
    ]
    maps = rng.random((draw(st.integers(1, 3)), 2, LOOKAHEAD_CHANNEL_COUNT), np.float32)
    lookahead_data = LookaheadData(
        maps, [make_strided_planes() for _ in range(draw(st.integers(0, MAX_LOOKAHEAD_PICTURES)))]
    )
    return ConcealmentJob(
        make_strided_planes(),
        lost,
        references,
        depth,
        draw(st.booleans()),
        draw(st.sampled_from([None, lookahead_data])),
    )


def compare_planes(first, second):
    return all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in zip(first, second, strict=True))


@seeded
@given(generate_jobs(), st.booleans(), st.booleans())
def test_job_and_result_are_unchanged_by_round_trip(job, denoise, is_compact):
    layout = select_sent_rows(job, describe_job(job)) if is_compact else describe_job(job)
    parts = pack_job(job, layout)
    options = JobOptions(Method.AEP, Mode.LIVE, denoise)
    message = encode_and_decode(
        Message(MessageType.JOB, options._asdict() | layout.to_fields() | {"id": 1}, parts)
    )
    header = parse_job(message, BrokerLimits.max_bytes)
    received_job = unpack_job(message, header.layout)
    assert (header.options, received_job.bit_depth, received_job.interlaced) == (
        options,
        job.bit_depth,
        job.interlaced,
    )
    assert np.array_equal(received_job.lost, job.lost)
    for index, (sent, received) in enumerate(zip(job.planes, received_job.planes, strict=True)):
        is_omissible = job.get_plane_mask(index) & (is_compact or job.lost.all())
        assert sent.dtype == received.dtype and ((sent == received) | is_omissible).all()
    for sent, received in zip(job.references, received_job.references, strict=True):
        assert sent.time == received.time and compare_planes(sent.image, received.image)
    assert (received_job.lookahead_data is None) == (job.lookahead_data is None)
    if job.lookahead_data:
        assert np.array_equal(received_job.lookahead_data.maps, job.lookahead_data.maps)
        assert all(
            compare_planes(*pair)
            for pair in zip(received_job.lookahead_data.pictures, job.lookahead_data.pictures, strict=True)
        )

    output_planes = [
        np.where(downscale_loss_mask(job.lost, plane.shape) | denoise | job.is_drifted, plane ^ 1, plane)
        for plane in job.planes
    ]
    response = encode_and_decode(pack_result(header, received_job, ConcealmentResult(output_planes, "name")))
    result = unpack_result(response, layout).apply_to(job)
    assert result.method == "name" and compare_planes(result.planes, output_planes)


@seeded
@given(st.sampled_from(sorted(VALID_HEADER)), ANY_VALUE)
def test_arbitrary_field_value_is_valid_or_rejected(name, value):
    assert_valid_or_rejected([msgpack.packb(VALID_HEADER | {name: value}), *VALID_PARTS])


@seeded
@given(st.integers(0, 160), st.integers(0, 8), st.binary(max_size=12))
def test_mutated_header_is_valid_or_rejected(offset, removed, inserted):
    header = msgpack.packb(VALID_HEADER)
    assert_valid_or_rejected([header[:offset] + inserted + header[offset + removed :], *VALID_PARTS])


@seeded
@given(ANY_VALUE | st.lists(st.lists(st.integers(-1, 5), max_size=3), max_size=4))
def test_result_with_rows_that_mismatch_its_parts_is_rejected(rows):
    layout = parse_parts([msgpack.packb(VALID_HEADER), *VALID_PARTS]).layout
    with pytest.raises(ProtocolError):
        parse_result(Message(MessageType.RESULT, {"rows": rows, "method": ""}, [b"odd", b"", b""]), layout)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"v": 2}, "must be 1, got"),
        ({"v": True}, "must be 1, got"),
        ({"type": "shout"}, "type must be one of"),
        ({"planes": [[4, 4], [2, 2]]}, "one plane, or three"),
        ({"planes": [[4, 4], [8, 2], [8, 2]]}, "chroma planes"),
        ({"planes": [[0, 4]]}, "must have 1 to"),
        ({"planes": [[2**40, 2**40]]}, "must have 1 to"),
        ({"planes": [[8192, 8192]], "references": [-1] * 8, "picture_keys": []}, "the limit is 268,435,456"),
        ({"bit_depth": 10}, "part 2 has 16 bytes, but the header describes 32"),
        ({"references": [-1]}, "picture_keys must have 0 or 2 items"),
        ({"cached_keys": [5]}, "describes 1 parts, but 4 follow"),
        ({"cached_keys": [None]}, "cached_keys must contain"),
        ({"mask_rows": [1, 2]}, "part 1 has 2 bytes, but the header describes 1"),
        ({"omitted_rows": [2, 4]}, "part 2 has 16 bytes, but the header describes 8"),
        ({"omitted_rows": [2, 5]}, "within 4 rows"),
        ({"references": [-1], "picture_keys": []}, "describes 7 parts, but 4 follow"),
        ({"references": [float("nan")]}, "finite"),
        ({"deadline_ms": -1}, "deadline_ms"),
        ({"mode": "fast"}, "live, standard, offline"),
    ],
)
def test_rejection_contains_cause_and_request_id(change, cause):
    with pytest.raises(ProtocolError, match=cause) as caught:
        parse_parts([msgpack.packb(VALID_HEADER | change), *VALID_PARTS])
    assert caught.value.request_id == 3


@pytest.mark.parametrize(
    "header",
    [
        b"\xdd\x7f\xff\xff\xff",
        b"\xdb\x7f\xff\xff\xff",
        b"\xdc\x0f\x00" * 1300,
        b"\x91" * 4096,
        msgpack.packb(VALID_HEADER | {"planes": [[8192, 8192]]}),
    ],
    ids=["array", "string", "wide nesting", "deep nesting", "picture"],
)
def test_oversized_declared_length_allocates_no_memory(header):
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError):
            parse_parts([header, *VALID_PARTS])
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_unknown_fields_are_ignored():
    assert parse_parts([msgpack.packb(VALID_HEADER | {"later": [1]}), *VALID_PARTS]) == parse_parts(
        [msgpack.packb(VALID_HEADER), *VALID_PARTS]
    )


def test_contiguous_planes_are_not_copied_and_only_damaged_rows_are_returned():
    plane, lost = np.zeros((64, 32), np.uint8), np.zeros((64, 32), bool)
    lost[16:32, :4] = True
    layout = describe_job(sent_job := ConcealmentJob([plane], lost))
    parts = pack_job(sent_job, layout)
    message = decode_message(Message(MessageType.JOB, layout.to_fields() | {"id": 0}, parts).encode())
    header = parse_job(message, BrokerLimits.max_bytes)
    job = unpack_job(message, layout)
    assert np.shares_memory(job.planes[0], plane)
    assert message.part_sizes == [64 * 32 // 8, 64 * 32]
    assert pack_result(header, job, ConcealmentResult(job.planes, "")).part_sizes == [16 * 32]


def test_error_text_is_sent_as_one_printable_line():
    error = to_exception(encode_and_decode(make_error_message(1, "input", "bad\n\udc80\x1b[0m" + "é" * 9000)))
    assert isinstance(error, ValueError) and str(error).isprintable() and str(error).startswith("bad")


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e9])
def test_out_of_range_lookahead_values_are_rejected(value):
    parts = [
        msgpack.packb(VALID_HEADER | {"hindsight": [1, 1, 0]}),
        *VALID_PARTS,
        np.full(LOOKAHEAD_CHANNEL_COUNT, value, "<f4").tobytes(),
    ]
    with pytest.raises(InputError, match="hindsight"):
        unpack_job(decode_message(parts), parse_parts(parts).layout)

"""The header parsers, on valid and corrupt input."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamconceal
from streamconceal.bitstream.assembler import PictureAssembler, pair_fields
from streamconceal.bitstream.bits import (
    START_CODE,
    BitReader,
    BitstreamError,
    escape,
    pack_bits,
    ue,
    unescape,
)
from streamconceal.bitstream.codecs import SYNTAXES
from streamconceal.bitstream.frame_loss.planner import DecodePlanner
from streamconceal.bitstream.geometry import Geometry, compute_coding_order
from streamconceal.bitstream.nal_splitter import split_nal_units
from streamconceal.transport.model import Fragment
from tests.support.streams import encode_stream

deterministic = settings(derandomize=True, deadline=None, database=None, max_examples=80)
CODECS = {"h264": "h264", "h264-mbaff": "h264", "hevc": "hevc", "mpeg2": "mpeg2video"}


@deterministic
@given(st.lists(st.integers(0, 2**31), min_size=1))
def test_exp_golomb_round_trip(values):
    reader = BitReader(pack_bits("".join(map(ue, values))))
    assert [reader.ue() for _ in values] == values


@deterministic
@given(st.lists(st.integers(0, 4)).map(bytes))
def test_escaping_round_trip(data):
    assert unescape(escape(data)) == data
    assert START_CODE not in escape(data)


@deterministic
@given(st.integers(1, 3000))
def test_nal_units_do_not_depend_on_chunk_size(chunk_size):
    data = encode_stream("h264", 6, raw=True)[:9000]
    chunks = [
        Fragment(0, "h264", data[offset : offset + chunk_size], offset, is_raw=True)
        for offset in range(0, len(data), chunk_size)
    ]
    nal_units = list(split_nal_units(chunks))
    assert [nal_unit.data for nal_unit in nal_units] == data.split(START_CODE)[1:]
    assert all(data[nal_unit.offset :].startswith(START_CODE + nal_unit.data) for nal_unit in nal_units)


def test_h264_parameter_sets_are_stored_by_their_ids():
    syntax = SYNTAXES["h264"]()
    nal_units = encode_stream("h264", 6, raw=True).split(START_CODE)[1:]
    sps = next(nal_unit for nal_unit in nal_units if nal_unit[0] & 0x1F == 7).rstrip(b"\0")
    # Both PPS refer to SPS 0.
    pps_units = [b"\x68" + pack_bits(ue(pps_id) + ue(0) + "001110001111001") for pps_id in (0, 1)]
    for nal_unit in (sps, *pps_units):
        syntax.parse_nal_unit(nal_unit)
    assert syntax.parameter_sets == (sps, *pps_units)


def test_mpeg2_picture_user_data_is_a_non_slice_unit():
    user_data, first_slice = b"\xb2GA94\x03", START_CODE + b"\x01"
    data = encode_stream("mpeg2", 2, raw=True).replace(first_slice, START_CODE + user_data + first_slice, 1)
    nal_units = split_nal_units([Fragment(0, "mpeg2video", data, 0)])
    assert (
        user_data in next(PictureAssembler(SYNTAXES["mpeg2video"]()).iter_pictures(nal_units)).non_slice_units
    )


def test_coding_order_follows_tile_scan():
    coding_order_indices = compute_coding_order(Geometry(64, 32, tile_boundaries=((1,), ())))
    assert coding_order_indices.tolist() == [[0, 2, 3, 4], [1, 5, 6, 7]]


def test_oversized_geometry_is_rejected():
    with pytest.raises(BitstreamError, match="above the limit"):
        Geometry(16000, 16000)


def corrupt_headers(data, rng):
    units = [bytearray(unit) for unit in data.split(START_CODE)]
    for unit in rng.sample(units[1:], rng.randint(1, 8)):
        unit[rng.randrange(min(len(unit), 12))] ^= 1 << rng.randrange(8)
        del unit[rng.choice([len(unit), rng.randint(1, 20)]) :]
    return START_CODE.join(units)


@pytest.mark.parametrize("profile", CODECS)
@deterministic
@given(rng=st.randoms(use_true_random=False))
def test_corrupt_headers_give_bounded_frame_count(profile, rng):
    data, syntax = corrupt_headers(encode_stream(profile, raw=True), rng), SYNTAXES[CODECS[profile]]()
    pictures = PictureAssembler(syntax).iter_pictures(split_nal_units([Fragment(0, syntax.name, data, 0)]))
    frames = list(DecodePlanner(syntax, pair_fields(pictures)).iter_frames())
    assert len(frames) <= 48 + 8 * 2 * 17
    assert [frame.reference_state.decode_index for frame in frames] == list(range(1, len(frames) + 1))


@pytest.mark.parametrize("profile", CODECS)
def test_inspect_succeeds_with_corrupt_headers(tmp_path, profile):
    for seed in range(10):
        (tmp_path / "in").write_bytes(corrupt_headers(encode_stream(profile, raw=True), random.Random(seed)))
        assert streamconceal.inspect(tmp_path / "in").pictures >= 20

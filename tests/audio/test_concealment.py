"""Test the replacement frames of each codec, by decoding them between their intact neighbors."""

import shutil
import subprocess
from functools import cache

import av
import numpy as np
import pytest

from streamconceal.audio.codecs.decoding import FrameDecoder
from streamconceal.audio.concealment import TrackConcealer, conceal_frames
from streamconceal.bitstream.bits import BitReader, pack_bits, u
from streamconceal.transport.audio_parser import AudioFrame, AudioParser, create_strict_decoder, try_decode
from streamconceal.transport.model import Fragment
from streamconceal.waveform.gap import SampleGap
from streamconceal.waveform.interpolation import interpolate_gap, measure_peak_level
from tests.support.audio_streams import compute_snr, generate_tones

LOST_INDEX = 8


def decode_packets(codec, packets, configuration, sample_rate, layout):
    decoder = create_strict_decoder(codec)
    decoder.sample_rate, decoder.layout, decoder.extradata = sample_rate, layout, configuration or None
    return [AudioFrame(data, try_decode(decoder, data), codec, configuration) for data in packets]


def encode_frames(codec, samples, layout="stereo", sample_rate=48000, bit_rate=0, **options):
    encoder = av.CodecContext.create(codec, "w")
    encoder.sample_rate, encoder.layout, encoder.format = sample_rate, layout, encoder.codec.audio_formats[0]
    encoder.bit_rate = bit_rate or 64_000 * len(samples)
    encoder.options = {"aac_coder": "fast", **options} if codec == "aac" else options
    packets = []
    for start in range(0, samples.shape[1], 960):
        frame = av.AudioFrame.from_ndarray(samples[:, start : start + 960].copy(), "fltp", layout)
        frame.sample_rate, frame.pts = sample_rate, start
        packets += encoder.encode(frame)
    packets = [bytes(packet) for packet in (*packets, *encoder.encode(None)) if packet.size]
    return decode_packets(codec.removeprefix("lib"), packets, encoder.extradata or b"", sample_rate, layout)


@cache
def encode_tones(codec, layout="stereo", sample_rate=48000, sample_count=24000, **options):
    samples = generate_tones(av.AudioLayout(layout), sample_count)
    return encode_frames(codec, samples, layout, sample_rate, **options)


def conceal_loss(frames, index=LOST_INDEX, count=1):
    """Return the replacement, and the samples of the intact track, the concealed one and one with silence."""
    packets, template = [frame.data for frame in frames], frames[index - 1 if index else count]
    context = template, packets[:index], count, packets[index + count :]
    replacement, silence = conceal_frames(*context), conceal_frames(*context, interpolate=False)
    return replacement, *(
        np.hstack(FrameDecoder(template).decode_frames([*context[1], *inserted, *context[3]]))
        for inserted in (packets[index : index + count], replacement.frames, silence.frames)
    )


def assert_restores_all_channels(frames, min_snr):
    replacement, clean, concealed, silent = conceal_loss(frames)
    assert replacement.method == "interpolation"
    assert min(map(compute_snr, clean - silent, clean - concealed)) > min_snr


@pytest.mark.parametrize(
    ("codec", "layout", "options", "min_snr"),
    [
        ("aac", "stereo", {}, 25),
        ("aac", "5.1", {}, 12),
        ("aac", "7.1", {}, 12),
        ("aac", "quad", {"aac_pce": "1"}, 20),
        ("ac3", "mono", {}, 25),
        ("ac3", "5.1(side)", {}, 12),
        ("eac3", "stereo", {}, 25),
        ("mp2", "stereo", {}, 18),
        ("libopus", "stereo", {}, 8),
        ("libopus", "5.1", {}, 5),
        ("pcm_mulaw", "mono", {}, 25),
        ("pcm_u8", "stereo", {}, 25),
        ("pcm_s24le", "7.1", {}, 12),
        ("flac", "stereo", {"frame_size": "1152"}, 25),
    ],
)
def test_tones_continue_through_a_lost_frame(codec, layout, options, min_snr):
    assert_restores_all_channels(encode_tones(codec, layout, **options), min_snr)


@pytest.mark.parametrize("sample_rate", [8000, 16000, 22050, 32000, 44100, 64000, 96000])
def test_aac_replacement_uses_short_windows_between_short_neighbors(sample_rate):
    samples = generate_tones(av.AudioLayout("mono"), 16000) / 8
    samples[0, 5000:11000:700] = 0.9
    frames = encode_frames("aac", samples, "mono", sample_rate, bit_rate=3 * sample_rate)

    def read_window_sequence(data):
        return int(BitReader(data[:3]).bits[16:18], 2)

    indices = range(4, 14)
    expected = [read_window_sequence(frames[index].data) for index in indices]
    assert set(expected) >= {1, 2, 3}
    for index in (indices[expected.index(sequence)] for sequence in (1, 2, 3)):
        replacement = conceal_loss(frames, index)[0]
        assert replacement.method != "silence"
        assert read_window_sequence(replacement.frames[0]) == expected[indices.index(index)]


def test_he_aac_replacement_compensates_for_the_sbr_delay():
    packets = [frame.data for frame in encode_tones("aac", sample_rate=24000)]
    # Object type 5 makes the decoder apply the SBR filter banks, from 24 kHz to 48 kHz.
    configuration = pack_bits(u(5, 5) + u(4, 6) + u(4, 2) + u(4, 3) + u(5, 2) + u(3, 0))
    frames = decode_packets("aac", packets, configuration, 48000, "stereo")
    assert frames[LOST_INDEX].sample_count == 2048
    assert_restores_all_channels(frames, 20)


def test_silk_replacement_keeps_the_mode_and_the_level():
    frames = encode_tones("libopus", "mono", application="voip", cutoff="4000", bit_rate=16000)
    replacement, clean, concealed, _ = conceal_loss(frames)
    lost_range = slice(960 * LOST_INDEX, 960 * (LOST_INDEX + 1))
    assert replacement.frames[0][0] >> 3 == frames[LOST_INDEX].data[0] >> 3 == 1
    assert 0.5 < concealed[:, lost_range].std() / clean[:, lost_range].std() < 1.1


def test_ac3_replacement_keeps_the_frame_size_and_the_metadata():
    metadata = {"dialnorm": "-23", "center_mixlev": "0.5", "surround_mixlev": "0", "audio_service_type": "vi"}
    frames = encode_tones("ac3", "5.1(side)", **metadata)
    [data], expected = conceal_loss(frames)[0].frames, frames[LOST_INDEX].data
    assert len(data) == len(expected)
    assert BitReader(data[4:8]).bits[:29] == BitReader(expected[4:8]).bits[:29]


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not on the PATH")
@pytest.mark.parametrize(
    ("codec", "layout", "options"),
    [
        ("s302m", "stereo", "s16"),
        ("s302m", "quad", "s32"),
        ("pcm_bluray", "5.1(side)", "s32"),
        ("pcm_bluray", "7.1", "s16"),
    ],
)
def test_transport_stream_pcm_is_interpolated(codec, layout, options):
    samples = generate_tones(av.AudioLayout(layout), 16000)
    command = f"ffmpeg -v error -f f32le -ar 48000 -ch_layout {layout} -i - -c:a {codec} -strict -2"
    command += f" -sample_fmt {options} -map 0 -f data -"
    data = subprocess.run(command.split(), input=samples.T.tobytes(), check=True, capture_output=True).stdout
    parser, frames = AudioParser(codec), []
    while data:
        size = 4 + int.from_bytes(data[:2])
        frames += parser.feed(Fragment(0, codec, data[:size], 0, 0, payload_unit_start=True))
        data = data[size:]
    assert_restores_all_channels(frames, 12)


@pytest.mark.parametrize("codec", ["aac", "ac3", "mp2", "pcm_s16le"])
def test_long_gap_fades_to_silence_without_a_click(codec):
    frames = encode_tones(codec, sample_count=72000)
    count = 36000 // frames[0].sample_count
    replacement, clean, concealed, _ = conceal_loss(frames, count=count)
    start = LOST_INDEX * frames[0].sample_count
    assert (replacement.method, len(replacement.frames)) == ("fade", count)
    assert compute_snr(*(signal[:, start : start + 720] for signal in (clean, clean - concealed))) > 10
    assert np.abs(concealed[:, start + 8000 : start + 28000]).max() < 1e-3
    curvatures = [np.abs(np.diff(signal[:, 4000:-4000], 2)).max() for signal in (concealed, clean)]
    assert curvatures[0] < 3 * curvatures[1]


@pytest.mark.parametrize("codec", ["aac", "ac3", "mp2", "libopus", "pcm_s16le"])
def test_random_losses_are_no_louder_than_their_context(codec):
    rng = np.random.default_rng(0)
    envelope = rng.choice([0, 0.01, 0.3], 20).repeat(1200)
    frames = encode_frames(codec, (envelope * rng.uniform(-1, 1, (2, 24000))).astype(np.float32))[1:-1]
    for index, count in (0, 1), (len(frames) - 2, 2), (3, 1), (5, 4):
        replacement, clean, concealed, _ = conceal_loss(frames, index, count)
        assert len(replacement.frames) == count
        assert (measure_peak_level(concealed, 48000) <= 1.1 * measure_peak_level(clean, 48000)).all()


def test_voiced_signal_with_changing_pitch_is_continued_by_pitch_repetition():
    phases = 2 * np.pi * np.cumsum(np.geomspace(90, 260, 4000)) / 8000
    voice = sum(np.sin(harmonic * phases) for harmonic in range(3, 9))[None].astype(np.float32) / 8
    concealed, method = interpolate_gap(voice, SampleGap(1800, 2200), 8000)
    assert method == "pitch_repetition"
    assert concealed[0, 1900:2100].std() == pytest.approx(voice.std(), rel=0.25)
    assert np.array_equal(np.delete(concealed, range(1800, 2200)), np.delete(voice, range(1800, 2200)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(40))
def test_any_gap_is_filled_within_the_peak_of_its_context(seed):
    rng = np.random.default_rng(seed)
    start, size, after_size = (
        int(rng.choice(sizes)) for sizes in ([0, 1, 7, 90, 900], [1, 2, 50, 400, 2000], [0, 3, 900])
    )
    indices = np.arange(start + size + after_size)
    rows = [
        np.sin(indices * rng.uniform(0, 3)),
        rng.uniform(-1, 1, len(indices)),
        indices % 97 == 0,
        indices >= 0,
    ]
    samples = (rng.choice([0, 1e-20, 1e-5, 1], (4, 1)) * rows).astype(np.float32)
    concealed = interpolate_gap(samples, SampleGap(start, start + size), 8000)[0]
    context, concealed_context = (
        np.delete(item, slice(start, start + size), 1) for item in (samples, concealed)
    )
    assert np.array_equal(concealed_context, context)
    assert (np.abs(concealed).max(1) <= np.abs(context).max(1, initial=0)).all()


def test_noise_keeps_over_a_quarter_of_its_power():
    noise = np.random.default_rng(0).normal(0, 0.1, (2, 12000)).astype(np.float32)
    concealed = interpolate_gap(noise, SampleGap(5000, 7000), 48000)[0]
    assert 0.05 < concealed[:, 5500:6500].std() < 0.1


def test_close_gaps_use_the_replacement_of_the_earlier_one():
    frames, concealer, replacements = encode_tones("ac3"), TrackConcealer(), {}
    for index, frame in enumerate(frames):
        if index in (6, 8):
            replacements[index] = concealer.add_gap(frames[index - 1], 1)
        else:
            concealer.add_frame(frame)
    concealer.flush()
    packets = [
        replacements[index].frames[0] if index in replacements else frame.data
        for index, frame in enumerate(frames)
    ]
    clean, concealed = (
        np.hstack(FrameDecoder(frames[0]).decode_frames(items)[6:10])
        for items in ([frame.data for frame in frames], packets)
    )
    assert compute_snr(clean, clean - concealed) > 20


def test_context_ends_at_a_change_of_format():
    stereo, mono = encode_tones("ac3"), encode_tones("ac3", "mono")
    replacement = conceal_frames(
        stereo[7], [frame.data for frame in stereo[:8]], 1, [frame.data for frame in mono]
    )
    assert replacement.method != "silence"
    assert FrameDecoder(stereo[7]).decode_frames(replacement.frames)[0].shape == (2, 1536)

"""Measure audio concealment, by repairing transport streams in which audio packets are marked as corrupt.

Usage: python benchmarks/audio.py [--music FILE...] [--speech FILE...] [--seed N] [--image FILE.png]

Speech needs `pip install speechmos onnxruntime`. The exit status is 1 if a target is missed.
"""

import argparse
import io
import sys
import tempfile
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

import streamconceal

SAMPLE_RATE, FRAME_RATE, AUDIO_PID, TS_PACKET_SIZE = 48_000, 5, 0x101, 188
STEREO_BIT_RATES = {"aac": 128_000, "ac3": 192_000, "eac3": 128_000, "mp2": 192_000, "libopus": 96_000}
MP2_FRAME_SIZE, MP2_DECODER_DELAY = 1152, 240
MAX_TONAL_ERROR_MS, MIN_MUSIC_SNR = 12, 8
TONAL_SECONDS, MUSIC_START_SECONDS, MUSIC_SECONDS = 8, 30, 6
PLCMOS_SAMPLE_RATE = 16_000


def read_samples(path: Path, layout: str, start_seconds: float = 0, seconds: float = 60) -> np.ndarray:
    resampler, blocks, sample_count = av.AudioResampler("fltp", layout, SAMPLE_RATE), [], 0
    with av.open(path) as container:
        if start_seconds and (container.duration or 0) / av.time_base > start_seconds + seconds:
            container.seek(round(start_seconds * av.time_base))
        for frame in container.decode(audio=0):
            frame.pts = None
            for resampled in resampler.resample(frame):
                blocks.append(resampled.to_ndarray())
                sample_count += resampled.samples
            if sample_count >= seconds * SAMPLE_RATE:
                break
    return np.hstack(blocks)


def encode_stream(samples: np.ndarray, codec: str, **muxer_options: str) -> bytes:
    file, layout = io.BytesIO(), "mono" if len(samples) == 1 else "stereo"
    with av.open(file, "w", "mpegts", muxer_options) as sink:
        video, audio = (
            sink.add_stream("libx264", FRAME_RATE),
            sink.add_stream(codec, SAMPLE_RATE, layout=layout),
        )
        video.codec_context.width, video.codec_context.height = 64, 48
        audio.codec_context.bit_rate = STEREO_BIT_RATES[codec] * len(samples) // 2
        for index, start in enumerate(range(0, samples.shape[1], SAMPLE_RATE // FRAME_RATE)):
            picture = av.VideoFrame.from_ndarray(np.full((48, 64, 3), 128, np.uint8))
            picture.pts, picture.time_base = index, Fraction(1, FRAME_RATE)
            block = samples[:, start : start + SAMPLE_RATE // FRAME_RATE].astype(np.float32, order="C")
            frame = av.AudioFrame.from_ndarray(block, "fltp", layout)
            frame.sample_rate, frame.pts, frame.time_base = SAMPLE_RATE, start, Fraction(1, SAMPLE_RATE)
            sink.mux([*video.encode(picture), *audio.encode(frame)])
        sink.mux([*video.encode(None), *audio.encode(None)])
    return file.getvalue()


def find_audio_packets(stream: bytes, *, only_unit_starts: bool) -> np.ndarray:
    headers = np.frombuffer(stream, np.uint8).reshape(-1, TS_PACKET_SIZE)[:, :3].astype(int)
    is_audio = (headers[:, 1] & 0x1F) << 8 | headers[:, 2] == AUDIO_PID
    return np.flatnonzero(is_audio & ((headers[:, 1] & 0x40 > 0) | (not only_unit_starts)))


def read_frames(stream: bytes) -> list[bytes]:
    with av.open(io.BytesIO(stream)) as container:
        return [bytes(packet) for packet in container.demux(audio=0) if packet.size]


def repair_frames(stream: bytes, corrupt_indices: np.ndarray) -> list[bytes]:
    """Set the error flag of some packets and erase their payload. Return the audio frames after repair."""
    packets = np.frombuffer(stream, np.uint8).reshape(-1, TS_PACKET_SIZE).copy()
    packets[corrupt_indices, 1] |= 0x80
    packets[corrupt_indices, 4:] = 0xA5
    with tempfile.TemporaryDirectory() as directory:
        packets.tofile(damaged := Path(directory, "damaged.ts"))
        streamconceal.repair(damaged, output := Path(directory, "output.ts"), workers=0)
        return read_frames(output.read_bytes())


def decode_frames(frames: Sequence[bytes], codec: str, channel_count: int) -> np.ndarray:
    decoder = av.CodecContext.create({"libopus": "opus", "mp2": "mp2float"}.get(codec, codec), "r")
    decoder.sample_rate, decoder.layout = SAMPLE_RATE, "mono" if channel_count == 1 else "stereo"
    return np.hstack([frame.to_ndarray() for data in frames for frame in decoder.decode(av.Packet(data))])


def iter_loss_ranges(clean: Sequence[bytes], repaired: Sequence[bytes]) -> Iterator[range]:
    """Yield each run of frames that differ. The frame counts must be equal."""
    indices = np.flatnonzero([first != second for first, second in zip(clean, repaired, strict=True)])
    for run in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1):
        yield range(run[0], run[-1] + 1)


def measure_losses(
    stream: bytes, codec: str, corrupt_indices: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Yield the clean and the repaired samples around each loss, and the index of the first lost frame's."""
    clean_frames, repaired_frames = read_frames(stream), repair_frames(stream, corrupt_indices)
    clean, repaired = (decode_frames(frames, codec, 2) for frames in (clean_frames, repaired_frames))
    frame_size, margin = round(clean.shape[1] / len(clean_frames)), SAMPLE_RATE // 8
    for lost in iter_loss_ranges(clean_frames, repaired_frames):
        context = slice(lost.start * frame_size - margin, lost.stop * frame_size + margin)
        yield clean[:, context], repaired[:, context], margin


def select_losses(indices: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` random items, which are far enough apart to be scored separately."""
    return np.array([rng.choice(group) for group in np.array_split(indices, 2 * count + 3)[2:-1:2]])


def score_tonal_audio(rng: np.random.Generator) -> bool:
    phases = 2 * np.pi * np.arange(TONAL_SECONDS * SAMPLE_RATE) / SAMPLE_RATE
    partials = [
        (pitch * harmonic, 0.1 / harmonic) for pitch in (220, 277.18, 329.63) for harmonic in range(1, 7)
    ]
    chord = np.array(
        [
            sum(level * np.sin(hertz * phases + rng.uniform(0, 7)) for hertz, level in partials)
            for _ in range(2)
        ]
    )
    print("| codec | losses | mean error, in ms of silence | largest |\n|---|---|---|---|")
    max_error = 0.0
    for codec in STEREO_BIT_RATES:
        stream = encode_stream(chord, codec)
        indices = select_losses(find_audio_packets(stream, only_unit_starts=False), 12, rng)
        errors = [
            1000 * np.sum((clean - repaired) ** 2) / np.sum(np.mean(clean**2, axis=1)) / SAMPLE_RATE
            for clean, repaired, _ in measure_losses(stream, codec, indices)
        ]
        print(f"| {codec} | {len(errors)} | {np.mean(errors):.1f} | {max(errors):.1f} |", flush=True)
        max_error = max(max_error, *errors)
    return max_error <= MAX_TONAL_ERROR_MS


def draw_losses(losses: Sequence[tuple[np.ndarray, np.ndarray, int]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(16, 2.2 * len(losses)), layout="tight")
    for (clean, repaired, start), axes in zip(
        losses, figure.subplots(len(losses), 3, squeeze=False), strict=True
    ):
        for signal, spectrogram in zip((clean, repaired), axes[1:], strict=True):
            axes[0].plot(signal[0, start - 600 : start + 2400], linewidth=0.6)
            spectrogram.specgram(
                signal[0] + 1e-9, NFFT=512, Fs=SAMPLE_RATE, noverlap=448, vmin=-130, vmax=-40
            )
    figure.savefig(path, dpi=80)


def compute_gap_snr(clean: np.ndarray, repaired: np.ndarray, start: int) -> float:
    """Errors outside the gap count too. A DC offset, which is trivial to predict, is not signal."""
    signal = (clean - clean.mean(1, keepdims=True))[:, start + MP2_DECODER_DELAY :][:, :MP2_FRAME_SIZE]
    return 10 * np.log10(np.sum(signal**2) / np.sum((clean - repaired) ** 2))


def score_music(paths: Sequence[Path], rng: np.random.Generator, image_path: Path | None) -> bool:
    print("\n| music | gaps of 24 ms | mean SNR, in dB | lowest |\n|---|---|---|---|")
    all_ratios, examples = [], []
    for path in paths:
        samples = read_samples(path, "stereo", MUSIC_START_SECONDS, MUSIC_SECONDS)
        stream = encode_stream(samples, "mp2", pes_payload_size="0")
        indices = select_losses(find_audio_packets(stream, only_unit_starts=True), 8, rng)
        losses = list(measure_losses(stream, "mp2", indices))
        ratios = [compute_gap_snr(*loss) for loss in losses]
        print(f"| {path.stem} | {len(ratios)} | {np.mean(ratios):.1f} | {min(ratios):.1f} |", flush=True)
        all_ratios += ratios
        examples.append(losses[0])
    print(f"| all | {len(all_ratios)} | {np.mean(all_ratios):.1f} | {min(all_ratios):.1f} |")
    print(f"\nThe median SNR is {np.median(all_ratios):.1f} dB.")
    if image_path:
        draw_losses(examples[::3], image_path)
    return bool(np.mean(all_ratios) >= MIN_MUSIC_SNR)


def compute_plcmos(samples: np.ndarray) -> float:
    from speechmos import plcmos

    size = samples.shape[1] // 6 * 6
    ratio = SAMPLE_RATE // PLCMOS_SAMPLE_RATE
    resampled = np.fft.irfft(np.fft.rfft(samples[0, :size])[: size // ratio // 2 + 1]) / ratio
    # The model averages over random raters.
    np.random.seed(0)
    return plcmos.run(resampled.clip(-1, 1), PLCMOS_SAMPLE_RATE)["plcmos"]


def score_speech(paths: Sequence[Path], codecs: Sequence[str], rng: np.random.Generator) -> bool:
    print("\n| codec | frames lost | PLCMOS intact | silence | repetition | concealed |\n" + "|---" * 6 + "|")
    samples, is_best = np.hstack([read_samples(path, "mono") for path in paths]), True
    for codec in codecs:
        stream = encode_stream(samples, codec, pes_payload_size="0")
        clean, unit_starts = read_frames(stream), find_audio_packets(stream, only_unit_starts=True)
        starts = select_losses(np.arange(len(clean)), 2 * samples.shape[1] // SAMPLE_RATE, rng)
        lost_indices = np.unique([start + offset for start in starts for offset in range(rng.integers(1, 4))])
        repaired = repair_frames(stream, unit_starts[lost_indices])
        silent_frame = read_frames(encode_stream(np.zeros((1, SAMPLE_RATE)), codec))[10]
        silenced, repeated = list(clean), list(clean)
        for index in lost_indices:
            silenced[index], repeated[index] = silent_frame, repeated[index - 1]
        scores = [
            compute_plcmos(decode_frames(frames, codec, 1))
            for frames in (clean, silenced, repeated, repaired)
        ]
        cells = " | ".join(f"{score:.2f}" for score in scores)
        print(f"| {codec} | {len(lost_indices) / len(clean):.0%} | {cells} |", flush=True)
        is_best &= scores[3] > max(scores[1:3])
    return is_best


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--music", type=Path, nargs="+", help="6 s of each file are scored, from 0:30")
    parser.add_argument("--speech", type=Path, nargs="+", help="the files are joined")
    parser.add_argument(
        "--speech-codecs", nargs="+", choices=STEREO_BIT_RATES, default=["aac", "ac3", "mp2", "libopus"]
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--image", type=Path, help="draw the waveforms and spectrograms of some music gaps")
    arguments = parser.parse_args()
    tonal_rng, music_rng, speech_rng = np.random.default_rng(arguments.seed).spawn(3)
    results = [score_tonal_audio(tonal_rng)]
    if arguments.music:
        results.append(score_music(arguments.music, music_rng, arguments.image))
    if arguments.speech:
        results.append(score_speech(arguments.speech, arguments.speech_codecs, speech_rng))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())

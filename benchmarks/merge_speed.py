"""Measures `repair --also` on two 1080p recordings against `inspect` on one. The exit status is 1 at a miss.

The second recording starts earlier, and each loses a burst every second that the other one has.
"""

import argparse
import filecmp
import random
import sys
import tempfile
from pathlib import Path

from recordings import DATAGRAM_SIZE
from timing.inputs import InputCache, VideoSpec
from timing.resource_monitor import ResourceUsage, run_command

ROOT = Path(__file__).parents[1]
MAX_TIME_RATIO = 1.5
START_OFFSET_FRACTION = 0.05
BURST_LENGTHS = (1, 1, 2, 3, 16, 40)


def write_recordings(clean: Path, directory: Path, seconds: int) -> list[Path]:
    """Write the first recording, the second one, and the first one without its losses."""
    datagram_count, rng = clean.stat().st_size // DATAGRAM_SIZE, random.Random(0)
    start, step = int(datagram_count * START_OFFSET_FRACTION), datagram_count // seconds
    lost_indices: list[set[int]] = [set(), set(), set()]
    for position in range(start + step, datagram_count - 2 * step, step):
        # The two bursts are at most 8 datagrams apart, so they often hit the same picture.
        for indices in rng.sample(lost_indices[:2], 2):
            position += rng.randint(1, 8)
            indices.update(range(position, position := position + rng.choice(BURST_LENGTHS)))
    paths = [directory / name for name in ("first.ts", "second.ts", "expected.ts")]
    for path, indices, first_index in zip(paths, lost_indices, (start, 0, start), strict=True):
        with clean.open("rb") as source, path.open("wb") as sink:
            datagrams = enumerate(iter(lambda source=source: source.read(DATAGRAM_SIZE), b""))
            sink.writelines(
                data for index, data in datagrams if index >= first_index and index not in indices
            )
    return paths


def measure_command(label: str, *arguments: object) -> ResourceUsage:
    usage, _ = run_command([sys.executable, "-m", "streamconceal", *arguments])
    print(f"{label}: {usage.seconds:.1f} s, {usage.cpu:.1f} s of CPU, {usage.megabytes:.0f} MB", flush=True)
    return usage


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=int, default=600, help="duration of the recordings")
    parser.add_argument("--clip", type=Path, default=ROOT / "samples/bunny-damaged.ts", help="source video")
    parser.add_argument("--out", type=Path, default=ROOT / "build/speed", help="directory for cached inputs")
    arguments = parser.parse_args()
    inputs = InputCache(arguments.clip, arguments.out.absolute() / "inputs")
    clean = inputs.get_video(VideoSpec("h264", "1080p", arguments.seconds, 1, 0))
    with tempfile.TemporaryDirectory(dir=arguments.out.absolute()) as directory:
        first, second, expected = write_recordings(clean, Path(directory), arguments.seconds)
        output = Path(directory, "out.ts")
        # Losses make inspect slower, so the loss-free recording is the stricter baseline.
        baseline = measure_command("inspect, without loss", "inspect", expected)
        merge = measure_command("repair --also", "repair", first, output, "--also", second)
        is_exact = filecmp.cmp(output, expected, shallow=False)
    ratio = merge.seconds / baseline.seconds
    print(f"time ratio: {ratio:.2f} (limit {MAX_TIME_RATIO}); CPU ratio: {merge.cpu / baseline.cpu:.2f}")
    print(f"the output {'equals' if is_exact else 'DIFFERS FROM'} the loss-free recording")
    return ratio > MAX_TIME_RATIO or not is_exact


if __name__ == "__main__":
    sys.exit(main())

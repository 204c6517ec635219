"""Generates the benchmark inputs from one clip, and caches them between runs."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np
import recordings
from degradations import add_noise, make_loss_pattern

SIZES = {"tiny": (96, 64), "256": (256, 256), "cif": (352, 288), "1080p": (1920, 1080), "2160p": (3840, 2160)}


class VideoSpec(NamedTuple):
    codec: str
    size: str
    cycle_seconds: float
    """The period of the loss pattern, so that the workload is proportional to the duration."""
    cycle_count: int
    burst_count: int
    """The number of loss bursts per cycle."""

    def __str__(self) -> str:
        return f"{self.codec}/{self.size}/{self.cycle_seconds * self.cycle_count}s"


TINY = VideoSpec("h264", "tiny", 4 / recordings.FRAME_RATE, 1, 0)


class InputCache:
    def __init__(self, clip: Path, cache: Path) -> None:
        key_data = b"".join(Path(path).read_bytes() for path in (clip, __file__, recordings.__file__))
        self._clip, self._directory = clip, cache / hashlib.sha256(key_data).hexdigest()[:12]
        self._directory.mkdir(parents=True, exist_ok=True)

    def get_video(self, video: VideoSpec) -> Path:
        codec, size, cycle_seconds, cycle_count, burst_count = video
        seconds = min(cycle_seconds, recordings.LOOP_SECONDS)

        def encode(target: Path) -> None:
            recordings.encode_loop(self._clip, target, codec, SIZES[size], seconds)

        def write_damaged(target: Path) -> None:
            clean = self._directory / "clean.ts"
            recordings.repeat_loop(
                self._get_or_create(f"loop-{codec}-{size}-{seconds}.ts", encode),
                clean,
                cycle_seconds * cycle_count,
            )
            recordings.drop_bursts(clean, target, burst_count, cycle_count=cycle_count)
            clean.unlink()

        return self._get_or_create("-".join(map(str, video)) + ".ts", write_damaged)

    def get_image(self, size: str, *, noisy: bool) -> Path:
        """Return a grayscale image, with impulse noise in 10% of its pixels if `noisy` is true."""
        return self._get_png(
            f"{size}-{noisy}",
            lambda: add_noise(self._decode_first_frame(size, "gray"), 0, 0.1 * noisy, False),
        )

    def get_frame(self, size: str) -> Path:
        """Return an image that contains the three planes of a 4:2:0 frame consecutively."""
        return self._get_png(f"{size}-frame", lambda: self._decode_first_frame(size, "yuv420p"))

    def get_mask(self, size: str) -> Path:
        """Return a mask in which every second block of every second block row is lost."""

        def draw() -> np.ndarray:
            width, height = SIZES[size]
            return 255 * make_loss_pattern("isolated", (height + 15, width + 15))[:height, :width].astype(
                np.uint8
            )

        return self._get_png(f"{size}-mask", draw)

    def _decode_first_frame(self, size: str, pixel_format: str) -> np.ndarray:
        with av.open(self._clip) as source:
            return next(source.decode(video=0)).reformat(*SIZES[size], pixel_format).to_ndarray()

    def _get_png(self, name: str, draw: Callable[[], np.ndarray]) -> Path:
        return self._get_or_create(f"{name}.png", lambda target: cv2.imwrite(str(target), draw()))

    def _get_or_create(self, name: str, make: Callable[[Path], object]) -> Path:
        path = self._directory / name
        if not path.exists():
            make(temp_path := path.with_name(f"unfinished-{name}"))
            temp_path.rename(path)
        return path

"""A client's copies of the pictures in its worker's cache.

Pictures are identified by content, because a decoder reuses and modifies its buffers. Comparing with a copy
is exact, and is several times faster than a cryptographic hash.
"""

import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import cv2

from streamconceal.concealment.job import ConcealmentJob, Planes
from streamconceal.remote.headers import JobLayout
from streamconceal.remote.limits import MAX_STREAM_CACHE_BYTES
from streamconceal.remote.serialization import ResultRows


def _compute_fingerprint(planes: Planes) -> tuple[object, ...]:
    luma = planes[0]
    samples = luma[:: len(luma) // 16 + 1, :: luma.shape[1] // 16 + 1]
    return samples.tobytes(), [(plane.shape, plane.dtype) for plane in planes]


@dataclass(eq=False)
class KeyedPicture:
    key: int
    planes: Planes
    """Arrays that no caller can modify."""
    fingerprint: tuple[object, ...]


class KeyedJob(NamedTuple):
    job: ConcealmentJob
    pictures: Sequence[KeyedPicture | None] = ()
    """One item for each of `JobLayout.picture_keys`."""
    result_key: int | None = None


class PictureIndex:
    """`assign_keys` is thread-safe. The other methods belong to the channel's I/O thread."""

    def __init__(self) -> None:
        self._keys, self._lock = count(), threading.Lock()
        self._pictures = weakref.WeakValueDictionary[int, KeyedPicture]()
        """The pictures that the worker caches or a request uses."""
        self._cached_pictures: dict[int, KeyedPicture] = {}
        self.has_worker_cache = False
        """Whether the last result came from a worker that has a cache, through a broker that supports it."""

    def assign_keys(self, job: ConcealmentJob) -> KeyedJob:
        """Return `job` with a key and a copy for each reference and lookahead picture."""
        if not job.references or sum(plane.nbytes for plane in job.planes) > MAX_STREAM_CACHE_BYTES:
            return KeyedJob(job)
        # A picture without lost pixels may be the result of the previous job.
        current_picture = self._find_picture(job.planes) if job.is_drifted else None
        references = [self._find_or_copy_picture(list(reference.image)) for reference in job.references]
        lookahead_data = job.lookahead_data
        lookahead_pictures = list(
            map(self._find_or_copy_picture, lookahead_data.pictures if lookahead_data else ())
        )
        job = replace(
            job,
            references=[
                reference._replace(image=picture.planes)
                for reference, picture in zip(job.references, references, strict=True)
            ],
            lookahead_data=lookahead_data
            and lookahead_data._replace(pictures=[picture.planes for picture in lookahead_pictures]),
        )
        return KeyedJob(job, [current_picture, *references, *lookahead_pictures], next(self._keys))

    def record_send(self, keyed_job: KeyedJob, layout: JobLayout, *, can_omit: bool) -> JobLayout:
        """Return `layout` with the keys of `keyed_job`. With `can_omit`, cached pictures are not sent."""
        pictures = {picture.key: picture for picture in keyed_job.pictures if picture}
        cached_keys = tuple(key for key in pictures if can_omit and key in self._cached_pictures)
        self._cached_pictures |= pictures
        return replace(
            layout,
            picture_keys=tuple(picture.key if picture else None for picture in keyed_job.pictures),
            cached_keys=cached_keys,
            result_key=keyed_job.result_key,
        )

    def record_result(self, keyed_job: KeyedJob, result: ResultRows, sent_jobs: Iterable[KeyedJob]) -> None:
        """Record the keys that the worker reported. It will also receive the pictures of `sent_jobs`."""
        if result.cached_keys is None:
            self.reset()
            return
        self.has_worker_cache = True
        # A job without keys may have run on another worker than the one that caches this client's pictures.
        if keyed_job.result_key is None:
            return
        pictures = [picture for sent_job in sent_jobs for picture in sent_job.pictures]
        pictures += map(self._cached_pictures.get, result.cached_keys)
        pictures += [
            picture for picture in keyed_job.pictures if picture and picture.key in result.cached_keys
        ]
        if keyed_job.result_key in result.cached_keys:
            planes = result.apply_to(keyed_job.job, copy=True).planes
            pictures.append(self._add_picture(keyed_job.result_key, planes))
        self._cached_pictures = {picture.key: picture for picture in pictures if picture}

    def record_error(self, layout: JobLayout) -> None:
        """The pictures that were sent with `layout` may not have reached a worker."""
        for key in layout.picture_keys:
            if key is not None and key not in layout.cached_keys:
                self._cached_pictures.pop(key, None)

    def reset(self) -> None:
        """Assume that no picture is cached, so that jobs are sent in full until the next result."""
        self.has_worker_cache, self._cached_pictures = False, {}

    def _add_picture(self, key: int, planes: Planes) -> KeyedPicture:
        picture = KeyedPicture(key, planes, _compute_fingerprint(planes))
        with self._lock:
            self._pictures[key] = picture
        return picture

    def _find_picture(self, planes: Planes) -> KeyedPicture | None:
        fingerprint = _compute_fingerprint(planes)
        with self._lock:
            candidates = [
                picture for picture in self._pictures.values() if picture.fingerprint == fingerprint
            ]
        for picture in reversed(candidates):
            pairs = zip(planes, picture.planes, strict=True)
            if not any(cv2.norm(src1=first, src2=second, normType=cv2.NORM_INF) for first, second in pairs):
                return picture
        return None

    def _find_or_copy_picture(self, planes: Planes) -> KeyedPicture:
        return self._find_picture(planes) or self._add_picture(
            next(self._keys), [plane.copy() for plane in planes]
        )

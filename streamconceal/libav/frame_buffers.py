"""Exposes the decoder's picture buffers as they are allocated. This is the only memory-unsafe module.

A decoder outputs frames in display order, which is too late to repair a reference picture. FFmpeg's public
get_buffer2 callback receives each buffer before it is decoded into. PyAV does not expose the callback, so
this module installs it with ctypes and validates each assumption about the memory layout.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import NamedTuple

import av
import av.codec.context
import numpy as np

from streamconceal.errors import DecoderError

_POINTER_SIZE = ctypes.sizeof(c_void_p)
# A Cython object begins with its reference count, its type and its method table.
_CONTEXT_POINTER_OFFSET = 3 * _POINTER_SIZE
# AVCodecContext is over 100 pointer-sized words long, and get_buffer2 is in its first half.
_CONTEXT_SEARCH_WORD_COUNT = 80
# FFmpeg's scratch buffers use the frame's stride, and hold blocks of up to 21 16-bit samples per row.
_OVERLAPPED_STRIDE = 64
_GetBufferCallback = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_int)


class _AVFramePrefix(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p * 8),
        ("linesize", c_int * 8),
        ("extended_data", c_void_p),
        ("width", c_int),
        ("height", c_int),
        ("nb_samples", c_int),
        ("format", c_int),
    )


class _AVBufferRef(ctypes.Structure):
    _fields_ = (("buffer", c_void_p), ("data", c_void_p), ("size", c_size_t))


class FrameBuffer(NamedTuple):
    """Writable plane views of one picture, padded to complete blocks. Each view keeps the memory alive."""

    planes: tuple[np.ndarray, ...]
    format: str


def _create_unsupported_error(reason: str) -> DecoderError:
    return DecoderError(f"this build of PyAV ({av.__version__}) is not supported: {reason}")


@cache
def _load_library() -> ctypes.CDLL:
    # PyAV's extension module links libavcodec and libavutil, so their symbols resolve through it.
    library = ctypes.CDLL(av.codec.context.__file__)
    signatures: dict[str, tuple[type | None, list[type]]] = {
        "avcodec_get_class": (c_void_p, []),
        "avcodec_default_get_buffer2": (c_int, [c_void_p, c_void_p, c_int]),
        "av_frame_clone": (c_void_p, [c_void_p]),
        "av_frame_free": (None, [POINTER(c_void_p)]),
        "av_frame_get_plane_buffer": (POINTER(_AVBufferRef), [c_void_p, c_int]),
        "av_get_pix_fmt_name": (c_char_p, [c_int]),
        "av_log_set_callback": (None, [c_void_p]),
    }
    for name, (result, arguments) in signatures.items():
        if not hasattr(library, name):
            raise _create_unsupported_error(f"the symbol {name} cannot be resolved")
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def remove_log_callback() -> None:
    """Disable FFmpeg's log. `av.logging.set_level(None)` aborts the process if another thread is logging."""
    _load_library().av_log_set_callback(None)


@cache
def get_plane_layout(format_name: str) -> tuple[np.dtype, tuple[tuple[int, int], ...]]:
    """Return the sample type of `format_name` and the (vertical, horizontal) subsampling of each plane."""
    video_format = av.VideoFormat(format_name, 16, 16)
    dtype = np.dtype(np.uint8 if video_format.components[0].bits <= 8 else np.uint16)
    return dtype, tuple(
        (16 // component.height, 16 // component.width) for component in video_format.components
    )


class _FrameReference:
    """A counted reference to the buffers of an AVFrame, released when this object is finalized."""

    def __init__(self, frame_address: int) -> None:
        self.address = _load_library().av_frame_clone(frame_address)
        if not self.address:
            raise MemoryError("av_frame_clone could not allocate a frame")
        weakref.finalize(self, _load_library().av_frame_free, c_void_p(self.address)).atexit = False


def _map_frame_buffer(frame_address: int) -> FrameBuffer:
    library, frame_reference = _load_library(), _FrameReference(frame_address)
    av_frame = _AVFramePrefix.from_address(frame_reference.address)
    format_name = library.av_get_pix_fmt_name(av_frame.format)
    if not format_name or av_frame.extended_data != frame_reference.address:
        raise _create_unsupported_error("AVFrame has an unexpected layout")
    dtype, subsampling = get_plane_layout(format_name.decode())
    planes = []
    for index, (subsampling_y, subsampling_x) in enumerate(subsampling):
        # Decoders pad to complete macroblocks, and vertically to complete macroblocks of both fields.
        row_count = (av_frame.height + -av_frame.height % 32) // subsampling_y
        column_count = (av_frame.width + -av_frame.width % 16) // subsampling_x
        start, stride = av_frame.data[index], av_frame.linesize[index]
        buffer_ref = library.av_frame_get_plane_buffer(frame_reference.address, index)
        if not buffer_ref or column_count * dtype.itemsize > stride:
            raise _create_unsupported_error(f"plane {index} has an unexpected layout")
        row_count = min(row_count, (buffer_ref.contents.data + buffer_ref.contents.size - start) // stride)
        memory = (ctypes.c_uint8 * (row_count * stride)).from_address(start)
        memory.clone = frame_reference
        planes.append(np.ndarray((row_count, column_count), dtype, memory, strides=(stride, dtype.itemsize)))
    return FrameBuffer(tuple(planes), format_name.decode())


def _overlap_rows(frame_address: int) -> FrameBuffer:
    """Shorten the frame's strides, so that its rows overlap and it fits in the CPU cache.

    The decoder then addresses only the start of each plane, and the pixels are meaningless.
    """
    av_frame = _AVFramePrefix.from_address(frame_address)
    if av_frame.extended_data != frame_address:
        raise _create_unsupported_error("AVFrame has an unexpected layout")
    if min(av_frame.linesize[:3]) >= 2 * _OVERLAPPED_STRIDE:
        av_frame.linesize[:3] = [_OVERLAPPED_STRIDE] * 3
    return FrameBuffer((), "")


class GetBufferHook:
    """Calls `on_allocate` with each buffer that a single-threaded decoder allocates, before decoding.

    If `on_allocate` is None, the pixels are discarded, and the buffers have no planes.
    """

    def __init__(self, context: av.CodecContext, on_allocate: Callable[[FrameBuffer], None] | None) -> None:
        library = _load_library()
        if type(context).__basicsize__ < _CONTEXT_POINTER_OFFSET + _POINTER_SIZE:
            raise _create_unsupported_error("the CodecContext object is too small")
        address = c_void_p.from_address(id(context) + _CONTEXT_POINTER_OFFSET).value
        if not address or c_void_p.from_address(address).value != library.avcodec_get_class():
            raise _create_unsupported_error("the AVCodecContext pointer was not found")
        words = (c_void_p * _CONTEXT_SEARCH_WORD_COUNT).from_address(address)
        default_callback = ctypes.cast(library.avcodec_default_get_buffer2, c_void_p).value
        callback_indices = [index for index, word in enumerate(words) if word == default_callback]
        if len(callback_indices) != 1:
            raise _create_unsupported_error("get_buffer2 was not found in AVCodecContext")
        allocated: list[FrameBuffer | Exception] = []

        def get_buffer(context_address: int, frame_address: int, flags: int) -> int:
            status: int = library.avcodec_default_get_buffer2(context_address, frame_address, flags)
            try:
                if status >= 0 and on_allocate:
                    allocated.append(buffer := _map_frame_buffer(frame_address))
                    on_allocate(buffer)
                elif status >= 0:
                    allocated.append(_overlap_rows(frame_address))
            except Exception as error:  # ctypes would print the exception and discard it.
                allocated.append(error)
            return status

        self._allocated, self._callback = allocated, _GetBufferCallback(get_buffer)
        words[callback_indices[0]] = ctypes.cast(self._callback, c_void_p).value

    @staticmethod
    def assert_not_main_thread() -> None:
        """Reject the main thread, where a KeyboardInterrupt in the callback would abort the allocation."""
        assert threading.current_thread() is not threading.main_thread(), "cannot decode on the main thread"

    def pop_buffers(self) -> list[FrameBuffer]:
        """Return the buffers allocated since the last call, or raise an exception from the callback."""
        allocations, self._allocated[:] = self._allocated[:], []
        for allocation in allocations:
            if isinstance(allocation, Exception):
                raise allocation
        return [allocation for allocation in allocations if isinstance(allocation, FrameBuffer)]

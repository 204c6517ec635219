"""Parses an RTSP server's byte stream (RFC 2326) into responses and interleaved frames, without I/O."""

import re
from collections.abc import Container, Iterator
from email.message import Message
from email.parser import HeaderParser
from typing import NamedTuple

from streamconceal.transport.rtp.packets import RTP_VERSION
from streamconceal.transport.rtp.sdp import MAX_SDP_SIZE

_MESSAGE_START = re.compile(rb"\$|RTSP/\d\.\d {1,4}\d{3}")
_MAX_START_SIZE, _FRAME_HEADER_SIZE = 16, 4
_BLANK_LINE = re.compile(rb"\r?\n\r?\n")
_STATUS_LINE = re.compile(r"RTSP/\d\.\d +(\d{3}) *(.*)", re.ASCII)


class RtspError(ConnectionError):
    """An invalid, failed or missing RTSP response. The connection can be retried."""


class RtspResponse(NamedTuple):
    status: int
    reason: str
    headers: Message
    body: str


class InterleavedFrame(NamedTuple):
    channel: int
    data: bytes


class RtspMessageParser:
    """A parser that skips everything except responses, and interleaved RTP or RTCP on one of `channels`."""

    def __init__(self, channels: Container[int]) -> None:
        self._channels, self._buffer = channels, bytearray()

    def feed(self, chunk: bytes) -> Iterator[RtspResponse | InterleavedFrame]:
        """Yield the messages that `chunk` completes."""
        self._buffer += chunk
        while start := _MESSAGE_START.search(self._buffer):
            del self._buffer[: start.start()]
            size, message = (
                self._parse_interleaved_frame() if self._buffer.startswith(b"$") else self._parse_response()
            )
            if size > len(self._buffer):
                return
            del self._buffer[:size]
            if message:
                yield message
        del self._buffer[:-_MAX_START_SIZE]

    def _parse_interleaved_frame(self) -> tuple[int, InterleavedFrame | None]:
        if len(self._buffer) <= _FRAME_HEADER_SIZE:
            return _FRAME_HEADER_SIZE + 1, None
        channel, size = self._buffer[1], _FRAME_HEADER_SIZE + int.from_bytes(self._buffer[2:4])
        if channel not in self._channels or self._buffer[_FRAME_HEADER_SIZE] >> 6 != RTP_VERSION:
            return 1, None
        if size > len(self._buffer):
            return size, None
        return size, InterleavedFrame(channel, bytes(self._buffer[_FRAME_HEADER_SIZE:size]))

    def _parse_response(self) -> tuple[int, RtspResponse | None]:
        if not (blank_line := _BLANK_LINE.search(self._buffer, 0, MAX_SDP_SIZE)):
            if len(self._buffer) >= MAX_SDP_SIZE:
                raise RtspError(f"invalid RTSP message: the header exceeds {MAX_SDP_SIZE} bytes")
            return MAX_SDP_SIZE, None
        start_line, _, header_text = (
            self._buffer[: blank_line.start()].decode(errors="replace").partition("\n")
        )
        headers = HeaderParser().parsestr(header_text)
        length = str(headers.get("Content-Length", "0")).strip()
        if not re.fullmatch("[0-9]{1,5}", length):
            raise RtspError("invalid RTSP message: Content-Length must be from 0 to 99999")
        size, status = blank_line.end() + int(length), _STATUS_LINE.match(start_line.strip())
        body = self._buffer[blank_line.end() : size].decode(errors="replace")
        return size, RtspResponse(int(status[1]), status[2], headers, body) if status else None

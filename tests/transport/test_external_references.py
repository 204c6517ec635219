"""Tests that references in a media file never cause access to another file or address."""

import os
import socket
import threading
from contextlib import suppress

import av
import pytest

import streamconceal
from streamconceal import InputError
from streamconceal.images.file_io import read_image
from tests.support.streams import encode_stream, remux_stream

FRAME_SIZE = (96, 96)


class AccessDetector:
    """A named pipe and a loopback port that record every access and send no data."""

    def __init__(self, directory):
        self.path, self.accesses, self._is_closed = directory / "external.ts", [], False
        os.mkfifo(self.path)
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        self._threads = [
            threading.Thread(target=self._record_accesses, args=(accept,), daemon=True)
            for accept in (lambda: self.path.open("wb"), lambda: self._server.accept()[0])
        ]
        for thread in self._threads:
            thread.start()

    def _record_accesses(self, accept):
        while not self._is_closed:
            with accept() as connection:
                self.accesses.append(connection)

    def close(self):
        self._is_closed = True
        pipe = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        with socket.create_connection(("127.0.0.1", self.port)):
            for thread in self._threads:
                thread.join(30)
        os.close(pipe)
        self._server.close()


@pytest.fixture
def detector(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("http_proxy", raising=False)
    yield (detector := AccessDetector(tmp_path))
    detector.close()


def _build_box(box_type, body):
    return (8 + len(body)).to_bytes(4) + box_type + body


def build_mp4_with_external_media(name):
    """Return an MP4 file whose data reference is a QuickTime alias to `name` in the same directory."""
    video = bytearray(remux_stream(encode_stream("h264", 24, FRAME_SIZE), "mp4"))
    path = b"/" + name.encode()
    alias = bytes(4 + 10 + 28 + 12 + 64 + 16) + b"\0\1\0\1" + bytes(16)
    alias += b"\0\2" + len(path).to_bytes(2) + path + bytes(len(path) % 2) + b"\xff\xff\0\0"
    entry, offset = _build_box(b"alis", alias), video.index(b"url ") - 4
    video[offset : offset + 12] = entry
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        offset = video.index(parent) - 4
        video[offset : offset + 4] = (int.from_bytes(video[offset : offset + 4]) + len(entry) - 12).to_bytes(
            4
        )
    return bytes(video)


def _build_playlist(target):
    return f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n".encode()


def build_external_references(detector):
    url = f"http://127.0.0.1:{detector.port}/external.ts"
    sdp = f"v=0\nc=IN IP4 127.0.0.1\nm=video {detector.port} RTP/AVP 33\na=control:{url}\n"
    return {
        "local.m3u8": _build_playlist(detector.path),
        "remote.m3u8": _build_playlist(url),
        "list.ffconcat": b"ffconcat version 1.0\nfile external.ts\n",
        "session.sdp": sdp.encode(),
        "manifest.mpd": f'<MPD profiles="urn:mpeg:dash:profile"><BaseURL>{url}</BaseURL></MPD>'.encode(),
        "picture.svg": f'<svg xmlns="http://www.w3.org/2000/svg"><image href="{url}"/></svg>'.encode(),
    }


@pytest.mark.parametrize("name", ["local.m3u8", "remote.m3u8", "list.ffconcat", "external.mp4"])
def test_unrestricted_ffmpeg_opens_external_reference(tmp_path, detector, name):
    (tmp_path / name).write_bytes(
        build_external_references(detector).get(name) or build_mp4_with_external_media("external.ts")
    )
    options = {"enable_drefs": "1", "protocol_whitelist": "file,http,tcp"}
    with suppress(av.FFmpegError):
        av.open(str(tmp_path / name), container_options=options, timeout=20).close()
    assert detector.accesses


def test_file_with_external_reference_is_rejected(tmp_path, detector):
    for name, data in build_external_references(detector).items():
        for file_name in (name, "disguised.ts", "disguised.mp4", "disguised.png"):
            (tmp_path / file_name).write_bytes(data)
            with pytest.raises(InputError):
                streamconceal.repair(file_name, "out.mkv")
            with pytest.raises(InputError):
                read_image(tmp_path / file_name)
    assert not detector.accesses


@pytest.mark.parametrize("target", ["out.mp4", "out.ts", "out.y4m"])
def test_external_media_of_mp4_is_not_opened(tmp_path, detector, target):
    (tmp_path / "in.mp4").write_bytes(build_mp4_with_external_media("external.ts"))
    with pytest.raises(InputError, match="no picture"):
        streamconceal.repair("in.mp4", target)
    assert not detector.accesses


def test_input_name_is_never_opened_as_url(detector):
    for name in (
        f"tcp://127.0.0.1:{detector.port}",
        "concat:external.ts|external.ts",
        "file:external.ts",
        "external%d.ts",
    ):
        with pytest.raises(InputError, match="expected a file path" if "://" in name else "No such file"):
            streamconceal.inspect(name)
    assert not detector.accesses

"""Extracts the captions, the active format description (AFD) and the HDR metadata of decoded frames."""

from typing import NamedTuple

from streamconceal.bitstream import sei
from streamconceal.decode.frame import Frame, get_side_data
from streamconceal.encode.metadata import ATSC_CAPTION_PREFIX, MetadataCopier

_AFD_PREFIX = sei.ATSC_PREFIX + b"DTG1"


class SideData(NamedTuple):
    captions: bytes = b""
    """ATSC A/53 cc_data, 3 bytes per entry."""
    sei_messages: tuple[tuple[int, bytes], ...] = ()
    """All other messages that apply to the frame, including those that persist from earlier frames."""


class SideDataExtractor:
    """An extractor for the frames of one codec, which must be passed in display order."""

    def __init__(self, codec: str) -> None:
        self._codec = codec
        self._copier = MetadataCopier(codec, codec)
        self._transfer_characteristics: int | None = None
        self._afd_messages: list[tuple[int, bytes]] = []

    def extract(self, frame: Frame) -> SideData:
        if frame.properties.color_trc != self._transfer_characteristics:
            # Static HDR metadata must not persist after a change to SDR.
            self._copier = MetadataCopier(self._codec, self._codec)
            self._transfer_characteristics = frame.properties.color_trc
        messages = self._copier.add_persistent_messages(self._copier.extract(frame.header_nal_units))
        afd_messages = [message for message in messages if message[1].startswith(_AFD_PREFIX)]
        # An AFD persists until the next one, or until the next sequence starts.
        if afd_messages or (frame.av_frame and frame.av_frame.key_frame and not frame.lost_share):
            self._afd_messages = afd_messages[-1:]
        other_messages = [
            message for message in messages if not message[1].startswith((_AFD_PREFIX, ATSC_CAPTION_PREFIX))
        ]
        # The decoder also converts captions in the SCTE 20 and DVD formats.
        cc_data = get_side_data(frame.av_frame, "A53_CC")
        return SideData(bytes(cc_data) if cc_data else b"", (*other_messages, *self._afd_messages))

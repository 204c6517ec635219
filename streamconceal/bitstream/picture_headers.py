"""Read the picture headers of access units without decoding them."""

from contextlib import suppress

from streamconceal.bitstream.bits import START_CODE, BitstreamError
from streamconceal.bitstream.codecs import SYNTAXES
from streamconceal.bitstream.model import PictureHeader, Slice

_MAX_SEARCH_BYTES = 8192


class PictureHeaderParser:
    def __init__(self, codec: str, parameter_sets: bytes = b"") -> None:
        self.syntax = SYNTAXES[codec]()
        self.parse(parameter_sets)

    def parse(self, access_unit: bytes) -> PictureHeader | None:
        """Return the header of the first valid slice of `access_unit`, which is in Annex B format."""
        for nal_unit in filter(None, access_unit[:_MAX_SEARCH_BYTES].split(START_CODE)[1:]):
            with suppress(BitstreamError):
                if isinstance(parsed := self.syntax.parse_nal_unit(nal_unit), Slice):
                    return parsed.header
        return None

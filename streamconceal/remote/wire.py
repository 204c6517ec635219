"""The message envelope: a msgpack header, then raw parts. docs/protocol.md is the specification."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeVar

import msgpack

from streamconceal.errors import InputError, StreamconcealError
from streamconceal.remote.errors import DeadlineError, RefusedError, RemoteError, UnavailableError

VERSION = 1
MAX_HEADER_BYTES = 4096
MAX_PARTS = 128
MAX_ID = 2**63 - 1
MAX_TEXT_LENGTH = 500
HEARTBEAT_SECONDS = 0.5

MessagePart = Any
"""A contiguous buffer: bytes, an array or a `zmq.Frame`."""
EnumT = TypeVar("EnumT", bound=StrEnum)


class MessageType(StrEnum):
    HELLO = "hello"
    STATUS = "status"
    JOB = "job"
    RESULT = "result"
    ERROR = "error"
    READY = "ready"
    ALIVE = "alive"


class PeerRole(StrEnum):
    CLIENT = "client"
    WORKER = "worker"


class Lane(StrEnum):
    LIVE = "live"
    BULK = "bulk"


class ErrorCode(StrEnum):
    MALFORMED = "malformed"
    VERSION = "version"
    FORBIDDEN = "forbidden"
    TOO_LARGE = "too_large"
    INPUT = "input"
    BUSY = "busy"
    DEADLINE = "deadline"
    WORKER_LOST = "worker_lost"
    FAILED = "failed"
    STRANGER = "stranger"
    CACHE_MISS = "cache_miss"


_EXCEPTION_BY_CODE: dict[str, type[StreamconcealError]] = {
    ErrorCode.VERSION: RefusedError,
    ErrorCode.FORBIDDEN: RefusedError,
    ErrorCode.TOO_LARGE: InputError,
    ErrorCode.INPUT: InputError,
    ErrorCode.BUSY: UnavailableError,
    ErrorCode.DEADLINE: DeadlineError,
}


class ProtocolError(RemoteError):
    """A message was rejected. `request_id` is its `id` field, or None if that is unreadable."""

    def __init__(
        self, text: str, code: ErrorCode = ErrorCode.MALFORMED, request_id: int | None = None
    ) -> None:
        super().__init__(text)
        self.code, self.request_id = code, request_id


@dataclass(frozen=True)
class Message:
    """A protocol message. Each `get_` method validates a field, and raises ProtocolError if it is invalid."""

    message_type: MessageType
    fields: Mapping[str, Any]
    parts: Sequence[MessagePart] = ()

    def encode(self) -> list[MessagePart]:
        return [msgpack.packb({**self.fields, "v": VERSION, "type": self.message_type}), *self.parts]

    @property
    def id(self) -> int | None:
        return _get_request_id(self.fields)

    @property
    def part_sizes(self) -> list[int]:
        return [memoryview(part).nbytes for part in self.parts]

    def get_integer(self, name: str, minimum: int, maximum: int) -> int:
        if not is_integer(value := self.fields.get(name), minimum, maximum):
            raise self.make_error(
                f"{name} must be an integer from {minimum} to {maximum}, got {reprlib.repr(value)}"
            )
        return value  # type: ignore[return-value]

    def get_seconds(self, name: str) -> float | None:
        """Return the optional millisecond field `name`, converted to seconds."""
        if (value := self.fields.get(name)) is None:
            return None
        if not is_number(value) or value < 0:
            raise self.make_error(f"{name} must be nil or a non-negative number, got {reprlib.repr(value)}")
        return value / 1000

    def get_boolean(self, name: str) -> bool:
        if not isinstance(value := self.fields.get(name, False), bool):
            raise self.make_error(f"{name} must be true or false, got {reprlib.repr(value)}")
        return value

    def get_string(self, name: str) -> str:
        if not isinstance(value := self.fields.get(name), str) or len(value) > MAX_TEXT_LENGTH:
            raise self.make_error(
                f"{name} must be a string of at most {MAX_TEXT_LENGTH} characters, got {reprlib.repr(value)}"
            )
        return value

    def get_enum(self, name: str, enum_type: type[EnumT], default: EnumT | None = None) -> EnumT:
        if (value := self.fields.get(name, default)) not in list(enum_type):
            raise self.make_error(f"{name} must be one of {', '.join(enum_type)}, got {reprlib.repr(value)}")
        return enum_type(value)

    def get_array(self, name: str, min_length: int, max_length: int) -> list[Any]:
        if (
            not isinstance(value := self.fields.get(name, []), list)
            or not min_length <= len(value) <= max_length
        ):
            raise self.make_error(
                f"{name} must be an array of {min_length} to {max_length} items, got {reprlib.repr(value)}"
            )
        return value

    def check_part_sizes(self, expected_sizes: list[int]) -> None:
        if len(self.parts) != len(expected_sizes):
            raise self.make_error(
                f"the header describes {len(expected_sizes)} parts, but {len(self.parts)} follow"
            )
        for part_number, (actual_size, expected_size) in enumerate(
            zip(self.part_sizes, expected_sizes, strict=True), 1
        ):
            if actual_size != expected_size:
                raise self.make_error(
                    f"part {part_number} has {actual_size} bytes, but the header describes {expected_size}"
                )

    def make_error(self, text: str, code: ErrorCode = ErrorCode.MALFORMED) -> ProtocolError:
        return ProtocolError(text, code, self.id)


def decode_message(parts: Sequence[MessagePart]) -> Message:
    fields = _unpack_header(parts[0] if parts else b"")
    request_id = _get_request_id(fields)
    if not is_integer(fields.get("v"), VERSION, VERSION):
        raise ProtocolError(
            f"v (protocol version) must be {VERSION}, got {reprlib.repr(fields.get('v'))}",
            ErrorCode.VERSION,
            request_id,
        )
    if fields.get("type") not in list(MessageType):
        raise ProtocolError(
            f"type must be one of {', '.join(MessageType)}, got {reprlib.repr(fields.get('type'))}",
            request_id=request_id,
        )
    if len(parts) > MAX_PARTS:
        raise ProtocolError(f"a message must have at most {MAX_PARTS} parts", ErrorCode.TOO_LARGE, request_id)
    return Message(MessageType(fields["type"]), fields, parts[1:])


def make_error_message(request_id: int | None, code: str, text: str) -> Message:
    # A lone surrogate, as in an undecodable file name, is not valid in a msgpack string.
    printable = "".join(character if character.isprintable() else " " for character in text[:MAX_TEXT_LENGTH])
    return Message(MessageType.ERROR, {"id": request_id, "code": code, "message": printable})


def to_exception(error: Message) -> StreamconcealError:
    return _EXCEPTION_BY_CODE.get(error.get_string("code"), RemoteError)(error.get_string("message"))


def is_integer(value: object, minimum: int, maximum: int) -> bool:
    return type(value) is int and minimum <= value <= maximum


def is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def get_remaining_ms(deadline: float | None, now: float) -> float | None:
    """Return the milliseconds from `now` to `deadline`. Hosts share no clock, so deadlines are relative."""
    return None if deadline is None else max(0.0, 1000 * (deadline - now))


def _unpack_header(part: MessagePart) -> dict[str, Any]:
    if memoryview(part).nbytes > MAX_HEADER_BYTES:
        raise ProtocolError(f"the header is larger than {MAX_HEADER_BYTES} bytes", ErrorCode.TOO_LARGE)
    try:
        fields = msgpack.unpackb(memoryview(part), max_array_len=64, max_map_len=64, max_ext_len=0)
    except (ValueError, msgpack.UnpackException):
        fields = None
    if not isinstance(fields, dict):
        raise ProtocolError("the header is not a msgpack map")
    return fields


def _get_request_id(fields: Mapping[str, Any]) -> int | None:
    return fields["id"] if is_integer(fields.get("id"), 0, MAX_ID) else None

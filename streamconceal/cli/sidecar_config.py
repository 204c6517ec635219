"""Reads the sidecar's TOML file. Its keys, types and ranges are those of the command's options."""

import difflib
import math
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_type_hints

import typer

from streamconceal.cli.sidecar_arguments import build_sidecar_options
from streamconceal.errors import InputError
from streamconceal.options import LogLevel
from streamconceal.runtime.redaction import redact_argument
from streamconceal.sidecar.channels.config import ChannelConfig, SupervisorConfig, name_errors

_VERSION = 1
_MAX_FILE_BYTES, _MAX_CHANNELS = 1 << 20, 1000
_GLOBAL_KEYS = ("metrics", "workers", "log_level")
_COMMAND_KEYS = ("config", "check")
_ARGUMENT_KEYS = {"source": "input", "target": "output"}
# These values are text on the command line, but are often plain numbers.
_NUMERIC_TEXT_KEYS = ("metrics", "bitrate", "mux_rate")
# A name is a part of the path /health/NAME.
_CHANNEL_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")
_TYPE_NAMES = {bool: "true or false", int: "an integer", float: "a number", str: "a string", dict: "a table"}


class ConfigReader:
    def __init__(self, context: typer.Context, path: Path) -> None:
        """Options of `context` that apply to all channels take precedence over the file."""
        self._path, self._command = path, context.command
        self._types = get_type_hints(context.command.callback)
        self._defaults = context.command.make_context("sidecar", []).params
        self._overrides = {
            name: value
            for name, value in context.params.items()
            if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE"
        }
        self._parameter_names = {
            _ARGUMENT_KEYS.get(parameter.name) or flag.removeprefix("--").replace("-", "_"): parameter.name
            for parameter in context.command.params
            for flag in parameter.opts
            if parameter.name
        }
        for key, name in self._parameter_names.items():
            if name in self._overrides and key not in _GLOBAL_KEYS + _COMMAND_KEYS:
                raise InputError(
                    f"--config cannot be combined with a channel's options: set {key} in the file"
                )

    def load_config(self) -> SupervisorConfig:
        with name_errors(redact_argument(str(self._path))):
            document = _read_toml(self._path)
            if (version := _check_type("version", document.pop("version", _VERSION), int)) != _VERSION:
                raise InputError(f"version: expected {_VERSION}, got {version!r}")
            defaults, channels = (
                _check_type(key, document.pop(key, {}), dict) for key in ("defaults", "channels")
            )
            _check_keys("", document, [*_GLOBAL_KEYS, "version", "defaults", "channels"])
            settings = self._defaults | self._convert_values("", document) | self._overrides
            if not 0 < len(channels) <= _MAX_CHANNELS:
                raise InputError(
                    f"channels: expected 1 to {_MAX_CHANNELS} tables [channels.NAME], got {len(channels)}"
                )
            arguments = self._defaults | self._read_options("defaults.", defaults)
            return SupervisorConfig(
                {name: self._read_channel(name, table, arguments) for name, table in channels.items()},
                settings["metrics"],
                settings["workers"],
                LogLevel(settings["log_level"]),
            )

    def _read_channel(self, name: str, table: object, defaults: dict[str, Any]) -> ChannelConfig:
        if not _CHANNEL_NAME.fullmatch(name):
            raise InputError(
                f"channels.{redact_argument(name)!r}: a name must have 1 to 64 of A-Z a-z 0-9 _ . -"
            )
        key = f"channels.{name}"
        arguments = defaults | self._read_options(f"{key}.", _check_type(key, table, dict))
        for argument_name, required_key in _ARGUMENT_KEYS.items():
            if not arguments[argument_name]:
                raise InputError(f"{key}.{required_key}: the key is required")
        try:
            options = build_sidecar_options(arguments)
        except InputError as error:
            message = re.sub(r"(?<!\S)--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), str(error))
            raise InputError(f"{key}: {message}") from None
        return ChannelConfig.from_options(name, options)

    def _read_options(self, prefix: str, table: Mapping[str, Any]) -> dict[str, Any]:
        _check_keys(prefix, table, self._parameter_names.keys() - {*_GLOBAL_KEYS, *_COMMAND_KEYS})
        return self._convert_values(prefix, table)

    def _convert_values(self, prefix: str, table: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values of `table` by the names of the command's parameters."""
        arguments = {}
        for key, value in table.items():
            name = self._parameter_names[key]
            value_type = next(
                (item for item in (bool, int, float) if self._types[name] in (item, item | None)), str
            )
            if key in _NUMERIC_TEXT_KEYS and type(value) is int:
                value = str(value)
            arguments[name] = _check_type(prefix + key, value, value_type)
            if value_type is not bool and name not in _ARGUMENT_KEYS:
                with name_errors(prefix + key):
                    arguments[name] = self._parse_option(key, str(value))[name]
        return arguments

    def _parse_option(self, key: str, text: str) -> dict[str, Any]:
        try:
            return self._command.make_context("sidecar", [f"--{key.replace('_', '-')}={text}"]).params
        except typer.BadParameter as error:
            raise InputError(error.message.replace(text, redact_argument(text)).rstrip(".")) from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise InputError(f"the file exceeds the limit of {_MAX_FILE_BYTES} bytes")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read the file: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"the file must be UTF-8, but line {line_number} is not") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"invalid TOML: {error}") from None


def _check_type(key: str, value: Any, expected_type: type) -> Any:
    """The message omits `value`, which may contain a password."""
    if type(value) is not expected_type and not (expected_type is float and type(value) is int):
        actual_type = _TYPE_NAMES.get(
            type(value), "an array" if isinstance(value, list) else "a date or a time"
        )
        raise InputError(f"{key}: expected {_TYPE_NAMES[expected_type]}, got {actual_type}")
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{key}: expected a finite number, got {value}")
    if isinstance(value, str) and not value.isprintable():
        raise InputError(f"{key}: the string contains a control character or a special space")
    return value


def _check_keys(prefix: str, table: Mapping[str, Any], known_keys: Iterable[str]) -> None:
    known_keys = sorted(known_keys)
    for key in table:
        if key in known_keys:
            continue
        if key in _GLOBAL_KEYS:
            hint = "it applies to all channels, and must precede the first table"
        elif key == "passphrase":
            hint = "add ?passphrase=VALUE to the srt URL"
        elif matches := difflib.get_close_matches(key.lower(), known_keys, 1):
            hint = f"did you mean {matches[0]}?"
        else:
            hint = f"expected one of {', '.join(known_keys)}"
        raise InputError(f"{prefix}{redact_argument(key)}: unknown key; {hint}")

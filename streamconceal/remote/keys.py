"""CURVE key files. Each principal has a directory, and the broker's directory contains the allow-list.

Broker: DIR/broker/secret.json and DIR/broker/allowed/NAME.json.

Client or worker: DIR/NAME/secret.json and DIR/NAME/broker.json.
"""

import json
import os
import re
import stat
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import zmq
from zmq.utils import z85

from streamconceal.errors import InputError, OutputError
from streamconceal.remote.wire import PeerRole
from streamconceal.runtime.logs import RateLimitedWarning

FORMAT_VERSION = 1
BROKER_NAME = "broker"
_SECRET_FILE, _BROKER_PUBLIC_FILE, _ALLOW_LIST_DIRECTORY = "secret.json", "broker.json", "allowed"
_MAX_FILE_BYTES = 4096
_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_warn_unreadable = RateLimitedWarning("allow_list_entry_ignored")


class Principal(NamedTuple):
    name: str
    role: PeerRole


def make_keys(directory: Path, principals: Sequence[Principal]) -> list[Path]:
    """Create keys for `principals`, and for the broker if it has none, without overwriting any file.

    Return the new directories.
    """
    broker_directory = directory / BROKER_NAME
    _validate_new_names(directory, principals)
    created_directories = []
    try:
        if not os.path.lexists(broker_directory):
            directory.mkdir(parents=True, exist_ok=True)
            _create_key_directory(broker_directory)
            created_directories.append(broker_directory)
        broker_public_key = zmq.curve_public(load_secret_key(broker_directory)).decode()
        (broker_directory / _ALLOW_LIST_DIRECTORY).mkdir(exist_ok=True)
        for name, role in principals:
            public_key = _create_key_directory(directory / name)
            _write_key_file(directory / name / _BROKER_PUBLIC_FILE, 0o644, public_key=broker_public_key)
            _write_key_file(
                broker_directory / _ALLOW_LIST_DIRECTORY / f"{name}.json",
                0o644,
                public_key=public_key,
                role=role,
            )
            created_directories.append(directory / name)
    except OSError as error:
        raise OutputError(f"cannot write {error.filename or directory}: {error.strerror}") from error
    return created_directories


def load_secret_key(key_directory: Path) -> bytes:
    path = key_directory / _SECRET_FILE
    if not os.path.lexists(path) and os.path.lexists(key_directory / BROKER_NAME / _SECRET_FILE):
        raise InputError(f"{key_directory} is the parent of the key directories: pass a subdirectory")
    key = _extract_key(path, _read_key_file(path), "secret_key")
    if os.name == "posix" and path.stat().st_mode & stat.S_IRWXO:
        raise InputError(f"{path} is accessible to all users: run chmod 600 on it")
    return key


def load_broker_key(key_directory: Path) -> bytes:
    return _extract_key(
        key_directory / _BROKER_PUBLIC_FILE, _read_key_file(key_directory / _BROKER_PUBLIC_FILE), "public_key"
    )


class AllowList:
    """The authorized public keys. Each lookup rereads the files, so a new key needs no restart."""

    def __init__(self, key_directory: Path) -> None:
        self._directory = key_directory / _ALLOW_LIST_DIRECTORY
        if not os.path.isdir(self._directory):  # noqa: PTH112 (Path.is_dir raises without permission)
            raise InputError(
                f"{key_directory} is not a broker's key directory: it has no {_ALLOW_LIST_DIRECTORY}/"
            )

    def find(self, public_key: bytes) -> Principal | None:
        for path in sorted(self._directory.glob("*.json")):
            try:
                entry = _read_key_file(path)
                if _extract_key(path, entry, "public_key") == public_key:
                    return Principal(path.stem, PeerRole(entry.get("role", "")))
            except ValueError as error:
                _warn_unreadable(path=path, cause=error)
        return None


def _validate_new_names(directory: Path, principals: Sequence[Principal]) -> None:
    names = [principal.name for principal in principals]
    for name in names:
        if not _NAME_PATTERN.fullmatch(name):
            raise InputError(
                f"invalid key name {name!r}: expected 1 to 64 letters, digits, dots, underscores or dashes,"
                " starting with a letter or digit"
            )
        if name == BROKER_NAME or names.count(name) > 1:
            raise InputError(f"the key name {name!r} is reserved or repeated: names must be unique")
        for path in (directory / name, directory / BROKER_NAME / _ALLOW_LIST_DIRECTORY / f"{name}.json"):
            if os.path.lexists(path):
                raise OutputError(f"{path} already exists, and keys are never replaced: choose another name")


def _create_key_directory(key_directory: Path) -> str:
    """Create `key_directory` with a new key pair, and return the public key."""
    public, secret = zmq.curve_keypair()
    key_directory.mkdir(0o700)
    _write_key_file(
        key_directory / _SECRET_FILE, 0o600, secret_key=secret.decode(), public_key=public.decode()
    )
    return public.decode()


def _write_key_file(path: Path, mode: int, **fields: str) -> None:
    # Set the mode at creation, so that a secret key is never readable by other users.
    with open(path, "x", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        print(json.dumps({"version": FORMAT_VERSION, **fields}), file=file)


def _read_key_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(_MAX_FILE_BYTES))
    except OSError as error:
        raise InputError(f"cannot read the key file {path}: {error.strerror}") from error
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a key file")
    if content.get("version") != FORMAT_VERSION:
        raise InputError(f"{path} is not a key file of format version {FORMAT_VERSION}")
    return content


def _extract_key(path: Path, content: dict[str, Any], name: str) -> bytes:
    try:
        key = content[name].encode("ascii")
        if len(z85.decode(key)) == 32:
            return key
    except (KeyError, AttributeError, ValueError, struct.error):
        pass
    raise InputError(f"{path} has no valid {name}")

import json
import shutil
import threading

import pytest
import zmq

from streamconceal import InputError, OutputError
from streamconceal.remote.client import Client
from streamconceal.remote.concealer import RemoteConcealer
from streamconceal.remote.errors import RefusedError, RemoteError
from streamconceal.remote.keys import Principal, load_secret_key, make_keys
from streamconceal.remote.sockets import parse_broker_address
from streamconceal.remote.wire import PeerRole
from streamconceal.remote.worker import run_worker
from tests.support.remote_harness import TIMEOUT_SECONDS, ProcessHarness, is_expected_result, make_picture


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """A broker and a worker with keys from the `keys` command."""
    with ProcessHarness(tmp_path_factory.mktemp("deployment")) as harness:
        keys = harness.directory / "keys"
        assert harness.start("keys", keys).popen.wait(TIMEOUT_SECONDS) == 0
        broker = harness.start_broker("--keys", keys / "broker")
        harness.start_fake_worker(broker, keys / "worker")
        yield broker, keys


def add_client(keys, name):
    return make_keys(keys, [Principal(name, PeerRole.CLIENT)])[-1]


def read_key_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*.json")}


def test_allowed_key_is_accepted(deployment):
    broker, keys = deployment
    with Client(broker.address, keys=str(keys / "client")) as client:
        assert is_expected_result(client.conceal(*make_picture(1, 1024)), 1)


def test_key_is_added_and_revoked_without_restart(deployment):
    broker, keys = deployment
    key_directory = add_client(keys, "camera-7")
    (keys / "broker/allowed/a-corrupt-entry.json").write_text("[" * 3000)
    with Client(broker.address, keys=key_directory) as client:
        assert is_expected_result(client.conceal(*make_picture(1)), 1)
    (keys / "broker/allowed/camera-7.json").unlink()
    with (
        Client(broker.address, keys=key_directory) as client,
        pytest.raises(RefusedError, match="allow-list"),
    ):
        client.conceal(*make_picture(1))


def test_unknown_key_is_refused_for_client_concealer_and_worker(deployment, tmp_path):
    broker, keys = deployment
    key_directory = add_client(tmp_path, "unknown")
    shutil.copy(keys / "client/broker.json", key_directory)
    with (
        Client(broker.address, keys=key_directory) as client,
        pytest.raises(RefusedError, match="allow-list"),
    ):
        client.conceal(*make_picture(1))
    with pytest.raises(RefusedError, match="allow-list"):
        RemoteConcealer(broker.address, None, method="auto", mode="live", keys=key_directory)
    with pytest.raises(RefusedError, match="allow-list"):
        run_worker(broker.address, lambda _: None, threading.Event(), keys=key_directory)
    assert broker.get_metric("broker_refused_keys_total") >= 3


def test_client_key_cannot_register_as_worker(deployment):
    broker, keys = deployment
    with pytest.raises(RefusedError, match="cannot register as a worker"):
        run_worker(broker.address, lambda _: None, threading.Event(), keys=keys / "client")


@pytest.mark.parametrize("has_keys", [False, True])
def test_missing_keys_or_keys_of_another_broker_are_refused(deployment, tmp_path, has_keys):
    key_directory = add_client(tmp_path, "other-broker-client") if has_keys else None
    with (
        Client(deployment[0].address, keys=key_directory, timeout=1) as client,
        pytest.raises(RemoteError, match="broker"),
    ):
        client.conceal(*make_picture(1))


@pytest.mark.parametrize(
    "address", ["tcp://*:1", "tcp://0.0.0.0:1", "[::]:1", "192.0.2.1:1", "127.0.0.1.example:1"]
)
def test_non_loopback_address_requires_keys(address, tmp_path):
    with pytest.raises(InputError, match="streamconceal keys"):
        parse_broker_address(address, None)
    assert parse_broker_address(address, tmp_path).port == 1


def test_secret_keys_are_private_and_never_overwritten(tmp_path):
    key_directory = add_client(tmp_path, "one")
    original_files = read_key_files(tmp_path)
    assert [path.stat().st_mode & 0o077 for path in original_files if path.name == "secret.json"] == [0, 0]
    with pytest.raises(OutputError, match="never replaced"):
        make_keys(tmp_path, [Principal("two", PeerRole.WORKER), Principal("one", PeerRole.CLIENT)])
    assert read_key_files(tmp_path) == original_files
    add_client(tmp_path, "two")
    assert original_files.items() <= read_key_files(tmp_path).items()
    assert [
        path for path, text in read_key_files(tmp_path).items() if load_secret_key(key_directory) in text
    ] == [key_directory / "secret.json"]
    (key_directory / "secret.json").chmod(0o644)
    with pytest.raises(InputError, match="chmod 600"):
        load_secret_key(key_directory)
    with pytest.raises(InputError, match="parent of the key directories"):
        load_secret_key(tmp_path)


@pytest.mark.parametrize("name", ["../up", "", "broker", "a b", "a\n", "x" * 65])
def test_invalid_key_name_is_rejected(tmp_path, name):
    with pytest.raises(InputError):
        add_client(tmp_path / "keys", name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "format version 1"),
        *(({"secret_key": key}, "no valid") for key in ("#" * 40, "~" * 40, "a", 5)),
    ],
)
def test_invalid_key_file_raises_input_error(tmp_path, change, cause):
    path = add_client(tmp_path, "one") / "secret.json"
    assert (
        zmq.curve_public(load_secret_key(path.parent)).decode() == json.loads(path.read_text())["public_key"]
    )
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        load_secret_key(path.parent)

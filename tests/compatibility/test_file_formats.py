"""Version 1 receipts, reports, loss maps and key files."""

import json
from pathlib import Path

import streamconceal
from streamconceal.remote.keys import AllowList, Principal, load_broker_key, make_keys
from streamconceal.remote.wire import PeerRole
from streamconceal.report.model import Damage, DamageEvent, ReencodedSpan, Report, Silence
from streamconceal.transport.declared_loss import BlockRun, read_loss_map
from streamconceal.transport.model import Loss, LossCause

ARTIFACT_DIRECTORY = Path(__file__).with_name("v1")


def read_json(path):
    return json.loads(path.read_text())


def test_batch_with_stored_receipt_is_done_before(tmp_path):
    (receipt_path,) = (ARTIFACT_DIRECTORY / "receipts").iterdir()
    receipt = read_json(receipt_path)
    source, output_directory = tmp_path / "clip.ts", tmp_path / "output"
    receipt_directory = output_directory / ".streamconceal" / "receipts"
    receipt_directory.mkdir(parents=True)
    # The files have the stored sizes. Only the source path and the timestamps depend on the machine.
    source.write_bytes(bytes(receipt["input"][0]))
    receipt["source"] = str(source.resolve())
    receipt["input"][1:] = source.stat().st_mtime_ns, source.stat().st_ctime_ns
    for name, (size, _) in receipt["outputs"].items():
        (output_directory / name).write_bytes(bytes(size))
        receipt["outputs"][name][1] = (output_directory / name).stat().st_mtime_ns
    (receipt_directory / receipt_path.name).write_text(json.dumps(receipt))

    def repair_batch(method):
        options = {"mode": "live", "method": method, "thorough": True, "programme": 1, "reports": "json"}
        (outcome,) = streamconceal.repair_many(source, output_directory, workers=1, **options)
        return outcome.status

    assert repair_batch("aep") == "done before"
    assert repair_batch("rha") != "done before"


def assert_contains(actual, expected):
    """Assert that two JSON values are equal, except that objects in `actual` may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def test_report_with_stored_values_serializes_to_stored_json():
    stored = read_json(ARTIFACT_DIRECTORY / "report.json")
    derived_keys = {"version", "damaged_pictures", "lost_pictures", "inherited_pictures", "methods"}
    fields = {key: value for key, value in stored.items() if key not in derived_keys}
    item_types = {
        "damage": Damage,
        "cut_short": Damage,
        "events": DamageEvent,
        "spans": ReencodedSpan,
        "silences": Silence,
    }
    for key, item_type in item_types.items():
        fields[key] = [item_type(**item) for item in stored[key]]
    fields["transport_losses"] = [
        Loss(**item | {"cause": LossCause(item["cause"])}) for item in stored["transport_losses"]
    ]
    assert_contains(json.loads(json.dumps(Report(**fields).to_dict())), stored)


def test_stored_loss_map_loads():
    losses = read_loss_map(ARTIFACT_DIRECTORY / "loss_map.json")
    assert [(loss.offset, loss.size) for loss in losses.ranges] == [(52640, 0), (131600, 2632)]
    assert losses.by_pts == {982800: [BlockRun(1200, 240)]}
    assert losses.by_picture == {31: [BlockRun(0, 120)]}


def test_stored_public_keys_load():
    key_directory = ARTIFACT_DIRECTORY / "keys"
    assert load_broker_key(key_directory).decode() == read_json(key_directory / "broker.json")["public_key"]
    for principal in (Principal("camera", PeerRole.CLIENT), Principal("gpu", PeerRole.WORKER)):
        public_key = read_json(key_directory / "allowed" / f"{principal.name}.json")["public_key"]
        assert AllowList(key_directory).find(public_key.encode()) == principal


def test_new_key_files_have_stored_format(tmp_path):
    make_keys(tmp_path, [Principal("camera", PeerRole.CLIENT)])
    for directory, name in (("camera", "broker.json"), ("broker", "allowed/camera.json")):
        actual = read_json(tmp_path / directory / name)
        stored = read_json(ARTIFACT_DIRECTORY / "keys" / name)
        assert_contains(actual, stored | {"public_key": actual["public_key"]})
    assert {"version", "secret_key", "public_key"} <= read_json(tmp_path / "camera/secret.json").keys()

import json
import signal
from pathlib import Path

import pytest

import streamconceal


def pytest_configure():
    # A background job ignores SIGINT, and nohup SIGHUP. Child processes inherit that, but not a handler.
    for signal_number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(signal_number) == signal.SIG_IGN:
            signal.signal(
                signal_number,
                signal.default_int_handler if signal_number == signal.SIGINT else lambda *_: None,
            )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    patterns = Path(__file__).with_name("slow_tests.txt").read_text().splitlines()[1:]
    for item in items:
        if any(pattern in item.nodeid for pattern in patterns):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def repair(tmp_path):
    """A function that repairs bytes in `live` mode and returns the report and the output bytes."""

    def run_repair(data, suffix, loss_map=None, **options):
        source, target = tmp_path / "in", tmp_path / f"out{suffix}"
        source.write_bytes(data)
        if loss_map is not None:
            options["loss_map"] = tmp_path / "map"
            options["loss_map"].write_text(json.dumps({"version": 1, **loss_map}))
        report = streamconceal.repair(source, target, mode="live", overwrite=True, **options)
        return report, target.read_bytes()

    return run_repair

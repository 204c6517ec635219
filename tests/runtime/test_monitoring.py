import json
import signal
import subprocess
import sys
from datetime import datetime

import pytest
from prometheus_client import Counter

from streamconceal import InputError
from streamconceal.runtime.endpoints import Endpoint
from streamconceal.runtime.logs import RateLimitedWarning
from streamconceal.runtime.metrics import LivenessMonitor, create_registry, serve_metrics
from streamconceal.runtime.redaction import redact
from streamconceal.runtime.signals import stop_on_signals
from tests.support.remote_harness import TIMEOUT_SECONDS, fetch


def run_python(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rtsp://admin:hunter2@cam:554/a", "rtsp://admin:***@cam:554/***"),
        ("rtsp://me@example.org:p@ss/w:o#rd@cam/a", "rtsp://***"),
        ("rtsp://:hunter2@cam", "rtsp://:***@cam"),
        ("from rtsp://a:b@one to rtsp://c:d@two", "from rtsp://a:***@one to rtsp://c:***@two"),
        ("srt://host:9000?passphrase=hunter2&mode=caller", "srt://host:9000/***"),
        ("rtsp://cam/a?user=u&PASSWORD=hunter2", "rtsp://cam/***"),
        ("rtsp://cam/user=u_password=hunter2_channel=1", "rtsp://cam/***"),
        ("rtsp://cam:554/a?password=hun@ter2", "rtsp://***"),
        ("rtsp:/admin:hunter2@cam/a", "rtsp:/admin:***@cam/***"),
    ],
)
def test_passwords_are_redacted(text, expected):
    assert redact(text) == redact(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "udp://@239.0.0.1:1234",
        "udp://192.0.2.1@232.0.0.1:1234",
        "rtsp://u@[::1]:554",
        "tcp://HOST:PORT, udp://, or a:/b",
    ],
)
def test_urls_without_passwords_are_unchanged(text):
    assert redact(text) == text


def test_every_log_record_is_one_json_line_without_passwords():
    start = datetime.now().astimezone().replace(microsecond=0)
    stderr = run_python(r"""
import logging, warnings
from streamconceal.runtime.logs import configure_json_logging, log_event
configure_json_logging()
url = "rtsp://u:hunter2@cam"
urls = [{"in": url}]
log_event("one", urls=urls, text='a\n{"event": "forged"}\x1b\udc80', ratio=float("nan"), level=5, name=1)
warnings.warn(url)
try:
    raise OSError(url)
except OSError:
    logging.getLogger("library").exception("failed on %s", url)
""").stderr
    first, second, third = map(json.loads, stderr.splitlines())
    assert "hunter2" not in stderr
    assert start <= datetime.fromisoformat(first.pop("time")) <= datetime.now().astimezone()
    assert first == {
        "level": "info",
        "event": "one",
        "urls": [{"in": "rtsp://u:***@cam"}],
        "text": 'a\n{"event": "forged"}\x1b\udc80',
        "ratio": "nan",
        "name": 1,
    }
    assert second["level"] == "warning" and "OSError: rtsp://u:***@cam" in third["traceback"]


def test_rate_limited_warning_counts_suppressed_records(caplog, monkeypatch):
    warn = RateLimitedWarning("flood")
    for now in (0, 0.1, 0.2, 1.5):
        with monkeypatch.context() as patch:
            patch.setattr("time.monotonic", lambda now=now: now)
            warn()
    assert [record.fields["suppressed"] for record in caplog.records] == [0, 2]


@pytest.mark.parametrize(
    "text", ["9000", ":9000", "localhost:9000", "tcp://127.0.0.2:9000", "tcp://[::1]:9000"]
)
def test_loopback_address_forms_are_recognized(text):
    endpoint = Endpoint.parse(text, "tcp")
    assert endpoint.is_loopback and endpoint.port == 9000


@pytest.mark.parametrize(
    "text", ["", "host", "udp://host:1", "host:65536", "tcp://u:hunter2@host:1", "u:hunter2@h:1"]
)
def test_invalid_address_is_rejected_without_revealing_password(text):
    with pytest.raises(InputError, match="HOST:PORT") as caught:
        Endpoint.parse(text, "tcp")
    assert "hunter2" not in str(caught.value)


def test_metrics_and_health_are_served_on_loopback():
    registry, problems = create_registry(), ["no input from rtsp://u:hunter2@cam", None]
    Counter("pictures", "Pictures", registry=registry).inc(3)
    with serve_metrics("0", registry, problems.pop) as endpoint:
        assert endpoint.host == "127.0.0.1"
        assert "\npictures_total 3.0\n" in fetch(endpoint, "/metrics")[1]
        assert fetch(endpoint, "/health")[0] == 200
        status, body = fetch(endpoint, "/health")
        assert (status, json.loads(body)) == (
            503,
            {
                "healthy": False,
                "problem": "no input from rtsp://u:***@cam",
                "status": "unhealthy",
                "degradation": None,
            },
        )
        assert fetch(endpoint, "/other")[0] == 404
        with pytest.raises(InputError, match="in use"), serve_metrics(str(endpoint), registry, problems.pop):
            pass


def test_liveness_monitor_detects_stalled_loop(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 0)
    liveness_monitor = LivenessMonitor(10)
    monkeypatch.setattr("time.monotonic", lambda: 11)
    assert "11 s" in liveness_monitor.get_problem()
    liveness_monitor.record_heartbeat()
    assert liveness_monitor.get_problem() is None


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_first_signal_sets_stop_event_and_handlers_are_restored(signal_number):
    previous_handler = signal.getsignal(signal_number)
    with stop_on_signals() as stop_event:
        assert not stop_event.is_set()
        signal.raise_signal(signal_number)
        assert stop_event.wait(TIMEOUT_SECONDS)
    assert signal.getsignal(signal_number) == previous_handler


@pytest.mark.parametrize(("handler", "expected_output"), [("SIG_DFL", "True"), ("SIG_IGN", "False")])
def test_repeated_sighup_stops_gracefully_unless_it_is_ignored(handler, expected_output):
    code = f"""
import signal, threading
from streamconceal.runtime.signals import stop_on_signals
signal.signal(signal.SIGHUP, signal.{handler})
with stop_on_signals() as stop:
    signal.raise_signal(signal.SIGHUP)
    signal.raise_signal(signal.SIGHUP)
    for thread in set(threading.enumerate()) - {{threading.main_thread()}}:
        thread.join()
    print(stop.is_set())
"""
    assert run_python(code).stdout.strip() == expected_output


def test_second_signal_terminates_process():
    code = """
import signal
from streamconceal.runtime.signals import stop_on_signals
with stop_on_signals() as stop:
    signal.raise_signal(signal.SIGINT)
    stop.wait()
    signal.raise_signal(signal.SIGTERM)
"""
    assert run_python(code).returncode == -signal.SIGTERM

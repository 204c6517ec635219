"""The launch, channel, signal handling and timeouts of ChildProcess."""

import os
import signal
import time
from contextlib import closing

import pytest

from streamconceal.runtime.child_process import CHANNEL_ERRORS, ChildProcess

TIMEOUT_SECONDS = 60


def run_echo_child(channel, *arguments):
    channel.send((arguments, os.environ.get("CHILD_VARIABLE")))
    try:
        while True:
            channel.send(channel.receive())
    except EOFError:
        os._exit(7)


def run_hung_child(channel):
    time.sleep(TIMEOUT_SECONDS)


@pytest.fixture
def child():
    options = {"hang_timeout": TIMEOUT_SECONDS, "environment": {"CHILD_VARIABLE": "value"}}
    with closing(ChildProcess(run_echo_child, (3, "text"), **options)) as process:
        yield process


def test_child_receives_arguments_environment_and_large_message(child):
    assert child.channel.receive() == ((3, "text"), "value")
    payload = os.urandom(16 << 20)
    child.channel.send(payload)
    assert child.channel.receive() == payload


def test_sigint_during_startup_does_not_stop_child(child):
    os.kill(child.pid, signal.SIGINT)
    child.channel.receive()
    child.channel.send("message")
    assert child.channel.receive() == "message"
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_close_returns_status_of_child_that_exits_within_timeout(child):
    child.channel.receive()
    assert child.close(exit_timeout=TIMEOUT_SECONDS) == child.exit_status == 7


def test_killed_child_raises_channel_error(child):
    child.channel.receive()
    child.kill()
    with pytest.raises(CHANNEL_ERRORS):
        child.channel.receive()
    assert child.close(exit_timeout=None) == -signal.SIGKILL


def test_hung_child_raises_timeout_error_and_is_killed_on_close():
    with closing(ChildProcess(run_hung_child, hang_timeout=0.1)) as child, pytest.raises(TimeoutError):
        child.channel.receive()
    assert child.exit_status == -signal.SIGKILL

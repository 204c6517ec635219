"""The client, the broker and the worker read and write the messages of a stored version 1 session."""

import json
from pathlib import Path

import msgpack
import numpy as np
import pytest

from streamconceal.concealment.job import ConcealmentJob, ConcealmentResult, LookaheadData, Reference
from streamconceal.options import Method, Mode
from streamconceal.remote.broker_metrics import BrokerMetrics
from streamconceal.remote.broker_protocol import BrokerProtocol
from streamconceal.remote.channel import _JobRequest
from streamconceal.remote.errors import DeadlineError
from streamconceal.remote.headers import JobOptions, parse_job
from streamconceal.remote.limits import BrokerLimits
from streamconceal.remote.picture_index import PictureIndex
from streamconceal.remote.serialization import describe_job, pack_result, unpack_job, unpack_result
from streamconceal.remote.status import StatusMessage
from streamconceal.remote.wire import MessageType, decode_message, to_exception

STORED_MESSAGES = {
    name: [bytes.fromhex(part) for part in parts]
    for name, parts in json.loads((Path(__file__).with_name("v1") / "wire_messages.json").read_text()).items()
}
OPTIONS = JobOptions(Method.AEP, Mode.LIVE, False)


def make_planes(first_value):
    luma = np.arange(first_value, first_value + 16, dtype=np.uint16).reshape(4, 4)
    return [luma, *(np.full((2, 2), first_value + offset, np.uint16) for offset in (20, 30))]


@pytest.fixture
def job():
    lost = np.zeros((4, 4), bool)
    lost[2:, 1:] = True
    lookahead_data = LookaheadData(np.arange(26, dtype=np.float32).reshape(1, 1, 26), [make_planes(500)])
    return ConcealmentJob(
        make_planes(300), lost, [Reference(make_planes(400), -1.0)], 10, True, lookahead_data
    )


def assert_matches_stored(message, name):
    """Assert that `message` has the stored fields and parts. It may add fields and reword an error."""
    header, *parts = map(bytes, message.encode())
    stored_header, *stored_parts = STORED_MESSAGES[name]
    stored_fields = msgpack.unpackb(stored_header)
    stored_fields.pop("message", None)
    assert stored_fields.items() <= msgpack.unpackb(header).items()
    assert parts == stored_parts


def test_client_writes_stored_job(job):
    layout, index = describe_job(job), PictureIndex()
    request = _JobRequest(
        OPTIONS, layout, index.assign_keys(job), submit_time=0, deadline=0.5, budget_end_time=0.25
    )
    request.layout = index.record_send(request.keyed_job, layout, can_omit=index.has_worker_cache)
    assert_matches_stored(request.to_message(7, now=0), "client_job")


def test_client_reads_stored_status_result_and_error(job):
    status = StatusMessage.parse(decode_message(STORED_MESSAGES["status"]))
    assert status == StatusMessage(workers=1, credit=8, max_bytes=256 << 20, patience_ms=10_000)
    result = unpack_result(decode_message(STORED_MESSAGES["client_result"]), describe_job(job)).apply_to(job)
    assert (result.method, result.is_temporal) == ("aep", False)
    for plane, received, concealed in zip(result.planes, job.planes, make_planes(600), strict=True):
        first_lost_row = len(plane) // 2
        np.testing.assert_array_equal(
            plane, np.vstack([received[:first_lost_row], concealed[first_lost_row:]])
        )
    assert isinstance(to_exception(decode_message(STORED_MESSAGES["deadline_error"])), DeadlineError)


def test_stored_temporal_result_is_recognized_and_enables_no_cache():
    luma, index = np.zeros((16, 16), np.uint8), PictureIndex()
    job = ConcealmentJob([luma], np.eye(16, dtype=bool), [Reference([luma], -1)])
    result = unpack_result(decode_message(STORED_MESSAGES["temporal_result"]), describe_job(job))
    index.record_result(index.assign_keys(job), result, [])
    assert result.apply_to(job).is_temporal
    assert not index.has_worker_cache


def test_worker_reads_stored_job_and_writes_stored_result(job):
    message = decode_message(STORED_MESSAGES["worker_job"])
    header = parse_job(message, BrokerLimits.max_bytes)
    received_job = unpack_job(message, header.layout)
    assert (header.options, header.budget) == (OPTIONS, 0.25)
    np.testing.assert_equal(vars(received_job), vars(job))
    result = ConcealmentResult(make_planes(600), "aep")
    assert_matches_stored(pack_result(header, received_job, result), "worker_result")


def test_broker_reproduces_stored_session():
    last_messages = {}

    def send(peer, message):
        last_messages[peer, message.message_type] = message
        return True

    protocol = BrokerProtocol(BrokerLimits(), send, lambda _: True, BrokerMetrics())
    for peer, name in [
        (b"worker", "worker_hello"),
        (b"client", "client_hello"),
        (b"worker", "ready"),
        (b"worker", "alive"),
        (b"client", "client_job"),
        (b"worker", "worker_result"),
        (b"client", "client_job"),
    ]:
        protocol.receive(peer, STORED_MESSAGES[name], now=0)
        protocol.advance(now=0)
    # The worker has no credit for the second job, so that job expires.
    protocol.advance(now=0.5)
    assert_matches_stored(last_messages[b"client", MessageType.STATUS], "status")
    assert_matches_stored(last_messages[b"worker", MessageType.JOB], "worker_job")
    assert_matches_stored(last_messages[b"client", MessageType.RESULT], "client_result")
    assert_matches_stored(last_messages[b"client", MessageType.ERROR], "deadline_error")

"""Connects the sidecar's stages, runs each on a thread, and shuts them down.

receive -> ingest -> decoder (a child process) -> playout -> UDP send loop
              \\---- audio, subtitles and cues ----/
"""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from queue import Queue

import av

from streamconceal.errors import InputError, OutputError, StreamconcealError
from streamconceal.runtime.health import Health
from streamconceal.runtime.interruptible_wait import wait_for_item
from streamconceal.runtime.logs import log_event
from streamconceal.runtime.signals import stop_on_signals
from streamconceal.sidecar.decoder_supervisor import DecoderSupervisor
from streamconceal.sidecar.ingest import Ingest
from streamconceal.sidecar.input_factory import open_backup_input, open_input
from streamconceal.sidecar.io_factory import open_output
from streamconceal.sidecar.metrics import SidecarMetrics
from streamconceal.sidecar.options import SidecarOptions
from streamconceal.sidecar.outputs.transport_stream import TsUdpOutput
from streamconceal.sidecar.playout import Playout
from streamconceal.sidecar.playout_clock import PlayoutClock
from streamconceal.sidecar.status import StatusExporter, serve_channel_status
from streamconceal.transport.backup import BACKUP

# With Python's default interval, a busy thread could block the receive and send threads for 5 ms.
_GIL_SWITCH_SECONDS = 0.001
_Check = Callable[[], str | None]


def run_sidecar(options: SidecarOptions, export_status: StatusExporter = serve_channel_status) -> None:
    """Run until end of input or a stop signal, then flush the output. Call from the main thread only."""
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    metrics, playout_clock = SidecarMetrics(), PlayoutClock()
    checks: list[_Check] = [lambda: "starting"]
    degradation_checks: list[_Check] = []
    with ExitStack() as stack:
        source, backup_source = open_input(stack, options), open_backup_input(stack, options)
        health_check = partial(_check_health, checks, degradation_checks)
        stack.enter_context(export_status(options.metrics_address, metrics.registry, health_check))
        output = open_output(stack, options, playout_clock, metrics)
        decoder = DecoderSupervisor(options, metrics, is_live=source.is_live)
        stack.callback(decoder.kill)
        ingest = Ingest(source, options, decoder, metrics, backup_source)
        playout = Playout(decoder, output, playout_clock, options, metrics, source.is_live)
        checks[:] = [
            lambda: None if decoder.is_ready else "the decoder is starting",
            ingest.check_health,
            playout.check_health,
        ]
        degradation_checks += [lambda: decoder.worker_problem, ingest.monitor.check_degradation]
        stop = stack.enter_context(stop_on_signals())
        stages: list[Callable[[], None]] = [partial(ingest.receive, stop), ingest.run, decoder.run]
        if backup_source:
            stages.append(partial(ingest.receive, stop, BACKUP))
        if isinstance(output, TsUdpOutput):
            stages.append(output.run_send_loop)
        _run_threads(partial(_run_playout, playout), stages)
        if not playout.has_started and not stop.is_set():
            raise decoder.first_error or InputError("the input contains no video")
        log_event("stopped", frames=playout.written_frame_count)


def _check_health(checks: list[_Check], degradation_checks: list[_Check]) -> Health:
    return Health(_find_cause(checks), _find_cause(degradation_checks))


def _find_cause(checks: list[_Check]) -> str | None:
    return next(filter(None, (check() for check in checks)), None)


def _run_playout(playout: Playout) -> None:
    try:
        playout.run()
    except StreamconcealError:
        raise
    except (OSError, av.FFmpegError) as error:
        raise OutputError(f"cannot write the output: {error.strerror}") from error


def _run_threads(final_stage: Callable[[], None], other_stages: list[Callable[[], None]]) -> None:
    """Run each stage on its own thread, until `final_stage` returns or any stage raises an exception."""
    exit_reasons: Queue[BaseException | None] = Queue()

    def run_stage(stage: Callable[[], None]) -> None:
        try:
            stage()
        except BaseException as error:
            exit_reasons.put(error)
        if stage is final_stage:
            exit_reasons.put(None)

    for stage in (*other_stages, final_stage):
        # Use daemon threads, because the stages can block one another after an error.
        threading.Thread(target=run_stage, args=(stage,), daemon=True).start()
    if error := wait_for_item(exit_reasons):
        raise error

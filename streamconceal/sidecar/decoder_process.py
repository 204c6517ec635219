"""The child process that decodes and conceals, isolated because FFmpeg can crash on corrupt input.

It exchanges pickled messages with its parent over a private socket. A request is a list of fragments, or None
to end an input session. The response is a Checkpoint before each picture is decoded, a FrameMessage for each
output frame, and finally None.
"""

import gc
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from streamconceal.bitstream.model import CodedFrame, Syntax, to_annex_b
from streamconceal.concealment.frame_copy import copy_nearest_reference
from streamconceal.concealment.time_budget import TimeBudget
from streamconceal.decode.frame import Frame
from streamconceal.errors import InputError, StreamconcealError
from streamconceal.options import Policy
from streamconceal.runtime.child_process import PickleChannel
from streamconceal.runtime.logs import configure_json_logging, log_warning
from streamconceal.sidecar.checkpoint import Checkpoint
from streamconceal.sidecar.options import SidecarOptions
from streamconceal.sidecar.side_data import SideData, SideDataExtractor
from streamconceal.transport.model import Fragment

if TYPE_CHECKING:
    # The parent process also imports this module, and must not load the decoder.
    from streamconceal.pipeline_factory import PipelineFactory


class FrameMessage(NamedTuple):
    frame: Frame
    side_data: SideData
    remote_jobs: int
    deadline_misses: int
    """Both counts are increments since the previous message."""
    worker_problem: str | None


def _receive_fragments(channel: PickleChannel) -> Iterator[Fragment]:
    while (fragments := channel.receive()) is not None:
        yield from fragments
        channel.send(None)


def _create_warm_factory(options: SidecarOptions) -> "PipelineFactory":
    from streamconceal.pipeline_factory import PipelineFactory
    from streamconceal.remote.concealer_cache import make_warmup_job

    settings = replace(options.settings, policy=Policy(options.policy))
    factory = PipelineFactory(settings, TimeBudget(None), coarse=options.encoder.zero_latency)
    factory.warm_up(make_warmup_job())
    return factory


def _serve_requests(channel: PickleChannel, options: SidecarOptions) -> None:
    from streamconceal.decode.pipeline import Pipeline

    factory = _create_warm_factory(options) if options.policy.outputs_repairs else None
    # A full garbage collection would otherwise traverse all torch objects, and stall for two frames.
    gc.freeze()
    channel.send(None)
    reported_counts = (0, 0)
    extractor: SideDataExtractor | None = None

    def select_extractor(syntax: Syntax[Any], frames: Iterator[CodedFrame[Any]]) -> Iterator[CodedFrame[Any]]:
        nonlocal extractor
        extractor = SideDataExtractor(syntax.name)
        return frames

    def send_checkpoint(coded_frame: CodedFrame[Any]) -> None:
        picture = coded_frame.pictures[0]
        if not picture.is_placeholder:
            channel.send(
                Checkpoint(picture.offset, to_annex_b(picture.parameter_sets), coded_frame.can_start_decoding)
            )

    while True:
        pipeline = factory.create_pipeline() if factory else Pipeline(copy_nearest_reference)
        try:
            for frame in pipeline.iter_frames(_receive_fragments(channel), send_checkpoint, select_extractor):
                assert extractor
                job_count, miss_count = factory.remote_job_counts if factory else (0, 0)
                serializable_frame = replace(frame, av_frame=None)
                channel.send(
                    FrameMessage(
                        serializable_frame,
                        extractor.extract(frame),
                        job_count - reported_counts[0],
                        miss_count - reported_counts[1],
                        factory.get_worker_problem() if factory else None,
                    )
                )
                reported_counts = job_count, miss_count
        except InputError as error:
            # A limit was exceeded within an input session. The next pipeline decodes the remainder.
            channel.send(error)
        channel.send(None)


def _run_decode_thread(channel: PickleChannel) -> None:
    try:
        _serve_requests(channel, channel.receive())
    except (EOFError, ConnectionError, pickle.UnpicklingError):
        pass
    except StreamconcealError as error:
        channel.send(error)
    except Exception:
        log_warning("decoder_failed", traceback=traceback.format_exc())
    finally:
        # Normal interpreter shutdown can abort inside torch.
        os._exit(1)


def run_decoder(channel: PickleChannel) -> None:
    # A service manager may signal all processes, and this one must run until the parent has flushed.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    configure_json_logging()
    thread = threading.Thread(target=_run_decode_thread, args=(channel,), name="decode")
    thread.start()
    thread.join()

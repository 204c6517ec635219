"""Opens the re-encoded or raw output that `SidecarOptions` specifies."""

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from streamconceal.sidecar.metrics import SidecarMetrics
from streamconceal.sidecar.options import PIPE, OutputFormat, SidecarOptions, SidecarPolicy
from streamconceal.sidecar.outputs.base import Output
from streamconceal.sidecar.outputs.datagram_sender import open_datagram_sender
from streamconceal.sidecar.outputs.file import open_output_file
from streamconceal.sidecar.outputs.raw import NutOutput, Y4mOutput
from streamconceal.sidecar.outputs.transport_stream import TsFileOutput, TsUdpOutput
from streamconceal.sidecar.playout_clock import PlayoutClock


def open_output(
    stack: ExitStack, options: SidecarOptions, playout_clock: PlayoutClock, metrics: SidecarMetrics
) -> Output:
    target, output_format, encoder_options = options.target, options.select_output_format(), options.encoder
    if options.policy == SidecarPolicy.DROP:
        # The encoder would retain reordered frames for as long as their successors are dropped.
        encoder_options = replace(encoder_options, zero_latency=True)
    output: Output
    if "://" in target:
        output = TsUdpOutput(
            open_datagram_sender(stack, target, metrics), playout_clock, encoder_options, metrics
        )
    else:
        file = stack.enter_context(
            open_output_file(None if target == PIPE else Path(target), options.overwrite)
        )
        output = (
            TsFileOutput(file, encoder_options, metrics)
            if output_format == OutputFormat.TS
            else {OutputFormat.Y4M: Y4mOutput, OutputFormat.NUT: NutOutput}[output_format](file)
        )
    return stack.enter_context(closing(output))

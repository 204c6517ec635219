"""Options that are common to several commands."""

from pathlib import Path
from typing import Annotated

import typer

from streamconceal.options import LogLevel, Method

POLICY_HELP = (
    "Output between a loss and the next intact frame: the repair unless it is severely wrong (conceal),"
    " the last intact frame (freeze), or always the repair (estimate)."
)
ProgrammeOption = Annotated[
    int | None,
    typer.Option("--programme", "--program", help="Programme number to process."),
]
BrokerOption = Annotated[
    str | None, typer.Option(metavar="ADDR", help="Address of a broker whose workers conceal damaged frames.")
]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")]
MethodOption = Annotated[
    Method, typer.Option(help="Spatial concealment method to force for partially received pictures.")
]
DenoiseOption = Annotated[
    bool, typer.Option("--denoise", help="Also remove impulse noise from every frame, with RHA.")
]
DeviceOption = Annotated[
    str, typer.Option(metavar="auto|cpu|cuda|cuda:N", help="Device for the neural networks.")
]
KeysOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Key directory of this peer. Required for non-loopback addresses."),
]
LogLevelOption = Annotated[LogLevel, typer.Option(help="Minimum level of the log entries.")]
MetricsOption = Annotated[
    str | None,
    typer.Option(metavar="[HOST:]PORT", help="Serve /metrics and /health, on loopback unless HOST is given."),
]

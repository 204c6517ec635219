"""The `streamconceal` command."""

import platform
import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from streamconceal.cli import console, image, remote, sidecar, video
from streamconceal.cli.standard_error import ignore_stderr_failures
from streamconceal.errors import StreamconcealError
from streamconceal.runtime.redaction import redact


class _RedactingGroup(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            # A usage error repeats the argument. Its class depends on the version of typer.
            if hasattr(error, "message"):
                error.message = redact(str(error.message))
            raise


app = typer.Typer(
    cls=_RedactingGroup,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    video.repair,
    video.inspect,
    video.damage,
    image.image,
    sidecar.sidecar,
    remote.broker,
    remote.worker,
    remote.keys,
):
    app.command()(command)


class _SignalExit(BaseException):
    """Raised by the signal handler, so that stack unwinding removes temporary files."""


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("streamconceal"))
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Repair video damaged by packet loss."""


def _raise_signal_exit(signal_number: int, _: object) -> NoReturn:
    raise _SignalExit(signal_number)


def _fail_with_message(message: str, exit_status: int = 1) -> NoReturn:
    console.print_status(f"streamconceal: {message}")
    sys.exit(exit_status)


def _set_signal_handlers(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, handler)


def main() -> None:
    if platform.system() == "Windows":
        _fail_with_message("Windows is not supported: use WSL or Docker")
    ignore_stderr_failures()
    try:
        try:
            _set_signal_handlers(_raise_signal_exit)
            app(prog_name="streamconceal")
        finally:
            # An exception from the handler during the interpreter's shutdown would print a traceback.
            _set_signal_handlers(signal.SIG_IGN)
    except StreamconcealError as error:
        _fail_with_message(str(error))
    except MemoryError:
        _fail_with_message("out of memory")
    except _SignalExit as signal_exit:
        _fail_with_message("interrupted", 128 + signal_exit.args[0])

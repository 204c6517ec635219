"""The `broker`, `worker` and `keys` commands."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from streamconceal.cli.common_options import DeviceOption, KeysOption, LogLevelOption, MetricsOption
from streamconceal.options import LogLevel
from streamconceal.remote.errors import RemoteError
from streamconceal.remote.limits import (
    DEFAULT_ADDRESS,
    DEFAULT_CACHE_BYTES,
    JOB_TIMEOUT_SECONDS,
    MIB,
    BrokerLimits,
)


def broker(
    bind: Annotated[
        str, typer.Option(metavar="ADDR", help="TCP address on which to listen for clients and workers.")
    ] = DEFAULT_ADDRESS,
    keys: KeysOption = None,
    metrics: MetricsOption = None,
    log_level: LogLevelOption = LogLevel.INFO,
    max_job_mib: Annotated[
        int, typer.Option(help="Maximum job size including references, in MiB.")
    ] = BrokerLimits.max_bytes // MIB,
    queue_mib: Annotated[
        int, typer.Option(help="Queue capacity per lane, in MiB.")
    ] = BrokerLimits.queue_bytes // MIB,
    patience: Annotated[float, typer.Option(help="Peer timeout, in seconds.")] = BrokerLimits.peer_timeout,
) -> None:
    """Distribute concealment jobs from clients to workers."""
    from streamconceal.remote.broker import run_broker
    from streamconceal.runtime.logs import configure_json_logging, set_log_level
    from streamconceal.runtime.signals import stop_on_signals

    limits = BrokerLimits(max_bytes=max_job_mib * MIB, queue_bytes=queue_mib * MIB, peer_timeout=patience)
    configure_json_logging()
    set_log_level(log_level)
    with stop_on_signals() as stop_event:
        run_broker(bind, stop_event, limits=limits, keys=keys, metrics=metrics)


def worker(
    broker: Annotated[str, typer.Option(metavar="ADDR", help="TCP address of the broker.")] = DEFAULT_ADDRESS,
    device: DeviceOption = "auto",
    keys: KeysOption = None,
    metrics: MetricsOption = None,
    log_level: LogLevelOption = LogLevel.INFO,
    job_timeout: Annotated[
        float,
        typer.Option(help="Maximum run time of a job, in seconds. The worker exits if a job exceeds it."),
    ] = JOB_TIMEOUT_SECONDS,
    batch_size: Annotated[
        int | None,
        typer.Option(help="Maximum number of jobs per batch. Default: 16 on CUDA, and 1 on a CPU."),
    ] = None,
    cache_mib: Annotated[
        int, typer.Option(help="Capacity of the reference picture cache, in MiB.")
    ] = DEFAULT_CACHE_BYTES // MIB,
) -> None:
    """Run concealment jobs for a broker."""
    from streamconceal.runtime.logs import configure_json_logging, log_warning, set_log_level
    from streamconceal.runtime.signals import stop_on_signals

    configure_json_logging()
    set_log_level(log_level)
    with stop_on_signals() as stop_event:
        from streamconceal.remote.concealer_cache import ConcealerCache, describe_worker, resolve_device
        from streamconceal.remote.worker import run_worker

        device = resolve_device(device)
        try:
            run_worker(
                broker,
                partial(ConcealerCache.create_preloaded, device),
                stop_event,
                keys=keys,
                metrics=metrics,
                job_timeout=job_timeout,
                capabilities=describe_worker(device, batch_size),
                cache_bytes=cache_mib * MIB,
            )
        except RemoteError as error:
            log_warning("worker_failed", cause=error)
            _exit_immediately(1)
        _exit_immediately(0)


def _exit_immediately(exit_status: int) -> NoReturn:
    # Interpreter shutdown aborts the process if a lane thread is still inside torch.
    sys.stderr.flush()
    os._exit(exit_status)


def keys(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="Output directory, with one subdirectory per key pair.")
    ],
    client: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Name of a client key to create.")
    ] = None,
    worker: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Name of a worker key to create.")
    ] = None,
) -> None:
    """Create CURVE keys and add them to the broker's allow-list. Default: broker, client and worker."""
    from streamconceal.remote.keys import Principal, make_keys
    from streamconceal.remote.wire import PeerRole

    names_by_role = {PeerRole.CLIENT: client or [], PeerRole.WORKER: worker or []}
    principals = [Principal(name, role) for role in PeerRole for name in names_by_role[role]]
    for key_directory in make_keys(
        directory, principals or [Principal(role.value, role) for role in PeerRole]
    ):
        typer.echo(key_directory)

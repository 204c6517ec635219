"""Measures `sidecar --codec copy` on 1080p25 H.264 at 6 Mbit/s, which is sent on loopback in real time.

    python benchmarks/pass_through.py --clip VIDEO [--seconds N] clean|loss|channels... [-- SIDECAR OPTIONS]

clean:    one channel without loss; by default 60 s.
loss:     one channel with one burst per 10 s, compared with file repair; by default 600 s.
channels: 20 channels in one process, each with one burst per minute; by default 300 s.

The exit status is 1 if a target is missed.
"""

import argparse
import random
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from urllib.request import ProxyHandler, build_opener

import av
import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families
from timing.bench import ServiceProcess, start_service
from timing.live_streams import (
    Destination,
    capture_output,
    compute_packet_times,
    encode_loop,
    map_packets,
    select_bursts,
    send_streams,
    write_multiplex,
)
from timing.resource_monitor import get_cpu_seconds, record_memory

import streamconceal
from streamconceal.transport.model import TS_PACKET_SIZE
from streamconceal.transport.ts.analysis.analyzer import TsAnalyzer
from streamconceal.transport.ts.packetizer import read_pcrs
from streamconceal.transport.ts.packets import PACKETS_PER_DATAGRAM

BITRATE = 6_000_000
DEFAULT_SECONDS = {"clean": 60, "loss": 600, "channels": 300}
MAX_CORE_FRACTION, MAX_PSNR_LOSS, MAX_MEGABYTES = 0.03, 0.5, 3000
MAX_JITTER_SECONDS, MAX_DRIFT_SECONDS = 0.04, 0.005
SKIPPED_RESULTS = ("late", "failed", "no_splice_point")
TargetResults = dict[str, bool]


class Stream(NamedTuple):
    path: Path
    packets: np.ndarray
    packet_times: np.ndarray

    @property
    def datagram_times(self) -> list[float]:
        return self.packet_times[::PACKETS_PER_DATAGRAM].tolist()


class ChannelRun(NamedTuple):
    output_path: Path
    delays: np.ndarray
    """For each PCR, the seconds from the scheduled transmission of its datagram to its output."""
    results: Counter[str]
    core_fraction: float


def read_repair_results(service: ServiceProcess) -> Counter[str]:
    """Return the result counts, once every packet that has been sent has left the delay buffer."""
    time.sleep(service.wait_for_event("output_started")["delay_seconds"] + 1)
    address = service.wait_for_event("metrics_listening")["address"]
    with build_opener(ProxyHandler({})).open(f"http://{address}/metrics") as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    results = Counter[str]()
    for sample in (sample for family in families for sample in family.samples):
        if sample.name == "streamconceal_sidecar_repairs_total":
            results[sample.labels["result"]] += int(sample.value)
    if repairs := service.read_events("repair_applied"):
        median, maximum = np.percentile([repair["seconds"] for repair in repairs], [50, 100])
        margin = min(repair["margin_seconds"] for repair in repairs)
        print(f"spans with reduced effort: {sum(repair['reduced_spans'] for repair in repairs)}")
        print(f"repair time: median {median:.2f} s, max {maximum:.2f} s; smallest margin {margin:.2f} s")
    print(f"delay {service.wait_for_event('output_started')['delay_seconds']} s; results: {dict(+results)}")
    return results


def list_process_ids(service: ServiceProcess) -> list[int]:
    return [service.process.pid, *(child.pid for child in psutil.Process(service.process.pid).children())]


def parse_port(event: dict[str, str]) -> int:
    return int(event["address"].rpartition(":")[2])


def measure_delays(stream: Stream, start_time: float, output_path: Path, arrivals: np.ndarray) -> np.ndarray:
    input_indices, input_pcrs = read_pcrs(stream.packets)
    indices, pcrs = read_pcrs(map_packets(output_path))
    arrival_times = arrivals[np.searchsorted(arrivals[:, 0], indices * TS_PACKET_SIZE, "right"), 1]
    send_times = stream.packet_times[input_indices - input_indices % PACKETS_PER_DATAGRAM]
    return arrival_times - start_time - np.interp(pcrs, input_pcrs, send_times)


def run_channel(stream: Stream, lost_indices: frozenset[int], options: list[str]) -> ChannelRun:
    output_path = stream.path.with_name("output.ts")
    with capture_output(output_path) as (port, arrivals):
        urls = "udp://127.0.0.1:0", f"udp://127.0.0.1:{port}"
        arguments = "sidecar", *urls, "--codec", "copy", "--metrics", "0", *options
        with start_service(stream.path.with_name("log"), *arguments) as service:
            service.wait_for_event("decoder_ready")
            pids = list_process_ids(service)
            initial_cpu, start_time = get_cpu_seconds(pids), time.monotonic()
            destination = Destination(
                parse_port(service.wait_for_event("listening")), start_time, lost_indices
            )
            send_streams(stream.packets, stream.datagram_times, [destination])
            results = read_repair_results(service)
            # Each packet is received and sent once, although the two periods differ by the delay.
            core_fraction = (get_cpu_seconds(pids) - initial_cpu) / stream.packet_times[-1]
            memory = [psutil.Process(pid).memory_info().rss / 1e6 for pid in pids]
    print(
        f"{100 * core_fraction:.2f}% of a core; service {memory[0]:.0f} MB, repair {sum(memory[1:]):.0f} MB"
    )
    delays = measure_delays(stream, start_time, output_path, np.array(arrivals))
    return ChannelRun(output_path, delays, results, core_fraction)


def is_delay_constant(delays: np.ndarray) -> bool:
    low, high = np.percentile(delays - np.median(delays), [0.5, 99.5])
    tenths = [np.median(part) for part in np.array_split(delays, 10)]
    print(
        f"measured delay: median {np.median(delays):.3f} s;"
        f" 99% within {1000 * low:+.0f} to {1000 * high:+.0f} ms;"
        f" range {1000 * np.ptp(delays):.0f} ms; drift {1000 * (tenths[-1] - tenths[0]):+.1f} ms"
    )
    return max(-low, high) <= MAX_JITTER_SECONDS and abs(tenths[-1] - tenths[0]) <= MAX_DRIFT_SECONDS


def measure_clean(stream: Stream, arguments: argparse.Namespace) -> TargetResults:
    run = run_channel(stream, frozenset(), arguments.options)
    return {
        "byte-identical": np.array_equal(map_packets(run.output_path), stream.packets),
        "at most 3% of a core": run.core_fraction <= MAX_CORE_FRACTION,
        "constant delay": is_delay_constant(run.delays),
    }


def count_stream_errors(packets: np.ndarray) -> Counter[str]:
    analyzer, times, errors = TsAnalyzer(), compute_packet_times(packets), Counter[str]()
    for start in range(0, len(packets), 4096):
        errors.update(analyzer.analyze(packets[start : start + 4096], times[start : start + 4096]).errors)
    return errors


def iter_pictures(path: Path, errors: list[str]) -> Iterator[np.ndarray]:
    """Yield the samples of each picture, with the luma rows first. Audio is decoded only for `errors`."""
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for packet in container.demux():
            with av.logging.Capture() as logged:
                try:
                    frames = packet.decode()
                except av.FFmpegError as error:
                    frames, logged[:] = [], [(0, "", str(error))]
            errors += [message for _, _, message in logged]
            yield from (frame.to_ndarray() for frame in frames if isinstance(frame, av.VideoFrame))


def compare_with_file_repair(stream: Stream, damaged_path: Path, output_path: Path) -> TargetResults:
    file_path = damaged_path.with_name("file-repair.ts")
    spans = streamconceal.repair(damaged_path, file_path, workers=None, overwrite=True).spans
    span_indices = {index for span in spans for index in range(span.first_frame, span.last_frame + 1)}
    av.logging.set_level(av.logging.ERROR)
    errors: list[str] = []
    sources = iter_pictures(stream.path, []), iter_pictures(output_path, errors), iter_pictures(file_path, [])
    squared_errors, changed_count, frame_count = np.zeros(2), 0, 0
    try:
        for clean, *repaired in zip(*sources, strict=True):
            if frame_count in span_indices:
                luma_rows = slice(2 * len(clean) // 3)
                expected = clean[luma_rows].astype(np.float32)
                squared_errors += [np.mean((picture[luma_rows] - expected) ** 2) for picture in repaired]
            else:
                changed_count += not np.array_equal(clean, repaired[0])
            frame_count += 1
    except ValueError:
        errors.append(f"the frame counts differ after {frame_count} frames")
    psnr, file_psnr = 10 * np.log10(255**2 * len(span_indices) / squared_errors)
    print(f"{frame_count} frames, {len(span_indices)} in {len(spans)} spans; {changed_count} others changed")
    print(f"span PSNR-Y: {psnr:.2f} dB, file repair {file_psnr:.2f} dB; decoding errors: {errors[:3]}")
    return {
        "no decoding error": not errors,
        "frames outside the spans are bit-identical": not changed_count,
        "spans within 0.5 dB of file repair": psnr >= file_psnr - MAX_PSNR_LOSS,
    }


def measure_loss(stream: Stream, arguments: argparse.Namespace) -> TargetResults:
    bursts = select_bursts(stream.datagram_times, 10, arguments.seed)
    lost_indices = frozenset(index for burst in bursts for index in burst)
    print(f"{len(bursts)} bursts, {len(lost_indices)} datagrams")
    run, damaged_path = (
        run_channel(stream, lost_indices, arguments.options),
        stream.path.with_name("damaged.ts"),
    )
    is_lost = np.isin(np.arange(len(stream.packets)) // PACKETS_PER_DATAGRAM, list(lost_indices))
    stream.packets[~is_lost].tofile(damaged_path)
    new_errors = count_stream_errors(map_packets(run.output_path)) - count_stream_errors(stream.packets)
    print(f"new TR 101 290 errors: {dict(new_errors)}")
    return {
        "every burst repaired": not any(run.results[name] for name in SKIPPED_RESULTS),
        "no new TR 101 290 error": not new_errors,
        "constant delay": is_delay_constant(run.delays),
    } | compare_with_file_repair(stream, damaged_path, run.output_path)


def measure_channels(stream: Stream, arguments: argparse.Namespace) -> TargetResults:
    """The outputs go to sockets that are not read, and the sender shares the cores with the sidecar."""
    times, config_path, rng = stream.datagram_times, stream.path.with_name("channels.toml"), random.Random(0)
    with ExitStack() as stack:
        lines = ['metrics = "0"']
        for index in range(arguments.channels):
            sock = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            sock.bind(("127.0.0.1", 0))
            lines += f"[channels.c{index}]", 'input = "udp://127.0.0.1:0"', 'codec = "copy"'
            lines.append(f'output = "udp://127.0.0.1:{sock.getsockname()[1]}"')
        config_path.write_text("\n".join(lines))
        log_path = stream.path.with_name("log")
        service = stack.enter_context(start_service(log_path, "sidecar", "--config", str(config_path)))
        service.wait_for_event("decoder_ready")
        while len(service.read_events("decoder_ready")) < len(list_process_ids(service)) - 1:
            time.sleep(0.1)
        pids, destinations, burst_count = list_process_ids(service), [], 0
        for index, event in enumerate(service.read_events("listening")):
            bursts = select_bursts(times, 60, 1000 * arguments.seed + index)
            lost_indices = frozenset(index for burst in bursts for index in burst)
            destinations.append(
                Destination(parse_port(event), time.monotonic() + rng.uniform(1, 3), lost_indices)
            )
            burst_count += len(bursts)
        initial_cpu, memory = (
            [get_cpu_seconds([pid]) for pid in pids],
            stack.enter_context(record_memory(pids[:1], 1)),
        )
        send_streams(stream.packets, times, destinations)
        results = read_repair_results(service)
        cores = [
            (get_cpu_seconds([pid]) - cpu) / times[-1] for pid, cpu in zip(pids, initial_cpu, strict=True)
        ]
    print(f"{len(destinations)} channels, {burst_count} bursts; peak memory {max(memory):.0f} MB")
    print(f"cores: service {cores[0]:.2f}, {len(cores) - 1} repair processes {sum(cores[1:]):.2f}")
    return {
        "every channel runs": len(destinations) == arguments.channels,
        "no missed deadline": not any(results[name] for name in SKIPPED_RESULTS),
        "under 3 GB": max(memory) < MAX_MEGABYTES,
    }


def main() -> None:
    jobs = {"clean": measure_clean, "loss": measure_loss, "channels": measure_channels}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="+", choices=jobs)
    parser.add_argument("--clip", type=Path, required=True)
    parser.add_argument("--seconds", type=int, choices=range(10, 86_400), metavar="N")
    parser.add_argument("--channels", type=int, default=20)
    parser.add_argument("--mux-rate", type=int, help="constant multiplex rate in bit/s; default: variable")
    parser.add_argument("--seed", type=int, default=0, help="seed of the loss pattern")
    parser.add_argument("--directory", type=Path, help="directory that keeps the streams and the log")
    separator_index = [*sys.argv, "--"].index("--")
    arguments = parser.parse_args(sys.argv[1:separator_index])
    arguments.options, is_missed = sys.argv[separator_index + 1 :], False
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = arguments.directory or Path(temp_directory)
        loop_path, path = directory / f"{arguments.clip.stem}-loop.ts", directory / "clean.ts"
        if not loop_path.exists():
            encode_loop(arguments.clip, loop_path, BITRATE)
        for job in arguments.jobs:
            write_multiplex(loop_path, path, arguments.seconds or DEFAULT_SECONDS[job], arguments.mux_rate)
            packets = map_packets(path)
            stream = Stream(path, packets, compute_packet_times(packets))
            print(f"{job}: {packets.size * 8e-6 / stream.packet_times[-1]:.2f} Mbit/s")
            for name, is_met in jobs[job](stream, arguments).items():
                print(f"{job}, {name}: {'met' if is_met else 'MISSED'}", flush=True)
                is_missed |= not is_met
    sys.exit(is_missed)


if __name__ == "__main__":
    main()

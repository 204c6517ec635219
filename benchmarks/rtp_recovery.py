"""Compares FEC recovery with GStreamer's decoder, and measures the CPU time of receiving 20 Mbit/s with FEC.

Run it from the repository root, with `ffmpeg` and `gst-launch-1.0` on the PATH:

    python -m benchmarks.rtp_recovery peer|cpu

The exit status is 1 if the target is missed.
"""

import argparse
import multiprocessing
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

from streamconceal.sidecar.ingest import Ingest
from streamconceal.sidecar.input_factory import open_input
from streamconceal.sidecar.metrics import SidecarMetrics
from streamconceal.sidecar.options import SidecarOptions
from streamconceal.transport.model import Datagram
from streamconceal.transport.rtp.protection import Protection, RecoveryDelay
from streamconceal.transport.rtp.receiver import RtpReceiver
from tests.support.rtp_recovery import (
    COLUMN_PORT,
    MEDIA_PORT,
    ROW_PORT,
    SENDERS,
    add_fec_packets,
    record_fec_sender,
    wrap_ts_payloads,
)
from tests.support.sidecar_harness import find_free_port, split_datagrams

MATRICES, LOSS_FRACTIONS = ((5, 5), (10, 10), (20, 5)), (0.02, 0.05, 0.15)
BITRATE, MAX_CORE_FRACTION = 20_000_000, 0.1


def encode_noise(path, seconds):
    """Write MPEG-2 video and MP2 audio in a multiplex of `BITRATE` that has few null packets."""
    video, audio = "testsrc2=size=720x576:rate=25,noise=alls=30:allf=t", "sine"
    rate = str(round(0.93 * BITRATE))
    command = ["ffmpeg", "-nostdin", "-v", "error", "-f", "lavfi", "-i", video, "-f", "lavfi", "-i", audio]
    command += [
        "-t",
        str(seconds),
        "-b:v",
        rate,
        "-maxrate",
        rate,
        "-bufsize",
        "2M",
        "-muxrate",
        str(BITRATE),
    ]
    subprocess.run([*command, path], check=True)


def drop_items(items, fraction, seed):
    """Drop media and FEC packets independently. The first datagram starts both decoders."""
    rng = random.Random(seed)
    return [items[0], *(item for item in items[1:] if rng.random() >= fraction)]


def decode_with_receiver(items):
    protection = Protection(has_fec=True)
    receiver = RtpReceiver(0, recovery=(protection, RecoveryDelay.from_live_option(None, protection)))
    output = []
    for index, (port, data) in enumerate(items):
        output += receiver.push(Datagram(0, data, 8 * 1316 * index / BITRATE, is_fec=port != MEDIA_PORT))
    return {(item.packet.sequence, item.packet.payload) for _, item in [*output, *receiver.flush()]}


def decode_with_gstreamer(items, directory):
    """Pass `items` in their order to GStreamer's decoder, on one thread and with unlimited storage."""
    # rtpptdemux routes by payload type, and the decoder ignores that field of an FEC packet's RTP header.
    payload_types = {COLUMN_PORT: 96, ROW_PORT: 97}
    with (directory / "in.rtp").open("wb") as file:
        for port, data in items:
            marker_and_type = data[1] if port == MEDIA_PORT else data[1] & 0x80 | payload_types[port]
            file.write(len(data).to_bytes(2) + data[:1] + bytes([marker_and_type]) + data[2:])
    pipeline = (
        "filesrc location=in.rtp ! application/x-rtp-stream,media=video,clock-rate=90000 ! rtpstreamdepay"
        " ! rtpptdemux name=demux rtpst2022-1-fecdec name=fec size-time=18446744073709551615"
        " demux.src_33 ! fec.sink demux.src_96 ! fec.fec_0 demux.src_97 ! fec.fec_1"
        " fec.src ! rtpstreampay ! filesink location=out.rtp async=false"
    )
    subprocess.run(["gst-launch-1.0", "-q", *pipeline.split()], check=True, cwd=directory, timeout=60)
    packets = set()
    with (directory / "out.rtp").open("rb") as file:
        while data := file.read(int.from_bytes(file.read(2))):
            packets.add((int.from_bytes(data[2:4]), data[12:]))
    return packets


def compare_with_gstreamer(directory):
    encode_noise(path := directory / "in.ts", 0.6)
    is_met = True
    print("sender         matrix loss  lost  ours  GStreamer  wrong")
    for program in SENDERS:
        for matrix in MATRICES:
            items = record_fec_sender(program, path, *matrix)
            sent = {(int.from_bytes(data[2:4]), data[12:]) for port, data in items if port == MEDIA_PORT}
            for seed, fraction in enumerate(LOSS_FRACTIONS):
                received = drop_items(items, fraction, seed)
                received_count = sum(port == MEDIA_PORT for port, _ in received)
                output, peer_output = (
                    decode_with_receiver(received),
                    decode_with_gstreamer(received, directory),
                )
                count, peer_count = (
                    len(packets & sent) - received_count for packets in (output, peer_output)
                )
                is_met &= count >= peer_count and output <= sent
                print(
                    f"{program:14} {matrix[0]:2}x{matrix[1]:<3} {fraction:4.0%}"
                    f" {len(sent) - received_count:5}"
                    f" {count:5} {peer_count:10} {len(output - sent):6}"
                )
    return is_met


def send_items(items, seconds, port):
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        start_time = time.monotonic()
        for index, (item_port, data) in enumerate(items):
            time.sleep(max(start_time + seconds * index / len(items) - time.monotonic(), 0))
            sock.sendto(data, ("127.0.0.1", port + item_port - MEDIA_PORT))


def measure_cpu(directory, seconds):
    """Run the sidecar's receive and ingest threads, which include demultiplexing, without a decoder."""
    encode_noise(path := directory / "in.ts", seconds)
    items = drop_items(add_fec_packets(wrap_ts_payloads(split_datagrams(path.read_bytes())), 10, 10), 0.01, 0)
    port, metrics, stop = find_free_port(count=8), SidecarMetrics(), threading.Event()
    options = SidecarOptions(f"rtp://127.0.0.1:{port}?fec=1", "-")
    sender = multiprocessing.Process(target=send_items, args=(items, seconds, port))
    with ExitStack() as stack:
        decoder = SimpleNamespace(feed=lambda *_: None, close=lambda: None)
        ingest = Ingest(open_input(stack, options), options, decoder, metrics)
        threads = [threading.Thread(target=ingest.receive, args=(stop,)), threading.Thread(target=ingest.run)]
        sender.start()
        start_time = time.process_time()
        for thread in threads:
            thread.start()
        sender.join()
        stop.set()
        for thread in threads:
            thread.join()
        core_fraction = (time.process_time() - start_time) / seconds
    recovered_count, lost_count = (
        metrics.registry.get_sample_value(f"streamconceal_sidecar_{name}_packets_total", labels)
        for name, labels in [("recovered", {"source": "fec"}), ("lost", {"cause": "rtp_sequence"})]
    )
    print(f"{8e-6 * path.stat().st_size / seconds:.1f} Mbit/s with 10x10 FEC and 1% loss")
    print(f"{recovered_count:.0f} packets recovered, {lost_count:.0f} lost")
    print(f"{core_fraction:.1%} of a core (target: under {MAX_CORE_FRACTION:.0%})")
    return core_fraction < MAX_CORE_FRACTION


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=("peer", "cpu"))
    parser.add_argument("--seconds", type=float, default=10, help="duration of the cpu run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if arguments.target == "peer":
            return compare_with_gstreamer(Path(name))
        return measure_cpu(Path(name), arguments.seconds)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)

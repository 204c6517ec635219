"""Build packet captures."""

import io

import dpkt

LOOPBACK = bytes([127, 0, 0, 1])


def build_ip_packet(payload, sender_port=1, port=5004):
    udp = dpkt.udp.UDP(sport=sender_port, dport=port, ulen=8 + len(payload), data=payload)
    return dpkt.ip.IP(src=LOOPBACK, dst=LOOPBACK, p=17, data=udp)


def build_ethernet_frame(ip_packet):
    return bytes(dpkt.ethernet.Ethernet(data=ip_packet))


def write_frames(frames, writer=dpkt.pcap.Writer, link_type=1):
    file = io.BytesIO()
    capture_writer = writer(file, snaplen=9000, linktype=link_type)
    for index, frame in enumerate(frames):
        capture_writer.writepkt(frame, index / 500)
    return file.getvalue()


def build_capture(datagrams, writer=dpkt.pcap.Writer):
    return write_frames((build_ethernet_frame(build_ip_packet(payload)) for payload in datagrams), writer)


def build_timed_capture(arrivals):
    """Return a capture of (time, destination port, payload) tuples, in the order of their times."""
    file = io.BytesIO()
    writer = dpkt.pcap.Writer(file, snaplen=9000)
    for time, port, payload in sorted(arrivals, key=lambda arrival: arrival[0]):
        writer.writepkt(build_ethernet_frame(build_ip_packet(payload, port=port)), 100 + time)
    return file.getvalue()

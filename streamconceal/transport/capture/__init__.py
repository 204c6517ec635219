"""Packet captures: file records, UDP datagrams, flow selection and the extracted transport stream."""

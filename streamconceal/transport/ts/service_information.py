"""Select the DVB service information of one programme: its SDT entry and its EIT (ETSI EN 300 468, 5.2)."""

from streamconceal.transport.ts.psi import compute_crc32

SDT_PID, EIT_PID = SERVICE_INFORMATION_PIDS = 0x11, 0x12
_SDT_ACTUAL_TABLE_ID = 0x42
_EIT_ACTUAL_TABLE_IDS = {0x4E, *range(0x50, 0x60)}
_SDT_HEADER_SIZE, _SERVICE_HEADER_SIZE, _CRC_SIZE = 11, 5, 4


def filter_section(pid: int, section: bytes, service_id: int) -> bytes | None:
    """Return `section` without other services of the multiplex, or None if it has other services' events."""
    if pid == EIT_PID:
        is_selected = section[0] in _EIT_ACTUAL_TABLE_IDS and int.from_bytes(section[3:5]) == service_id
        return section if is_selected else None
    if section[0] != _SDT_ACTUAL_TABLE_ID:
        return section
    body, services = section[3:_SDT_HEADER_SIZE], section[_SDT_HEADER_SIZE:-_CRC_SIZE]
    while len(services) >= _SERVICE_HEADER_SIZE:
        size = _SERVICE_HEADER_SIZE + (int.from_bytes(services[3:5]) & 0xFFF)
        if int.from_bytes(services[:2]) == service_id:
            body += services[:size]
        services = services[size:]
    filtered = (int.from_bytes(section[:3]) & ~0xFFF | len(body) + _CRC_SIZE).to_bytes(3) + body
    return filtered + compute_crc32(filtered).to_bytes(_CRC_SIZE)

"""MPEG-TS parsing and packetizing (ISO/IEC 13818-1)."""

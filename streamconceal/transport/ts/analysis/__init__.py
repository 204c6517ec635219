"""Live measurement of a transport stream, after ETSI TR 101 290 (5.2.1 and 5.2.2)."""

"""MPEG program streams (.mpg, .vob), which are converted to a transport stream."""

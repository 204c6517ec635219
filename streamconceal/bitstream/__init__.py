"""Header parsing, access unit assembly and placeholder pictures for H.264, HEVC and MPEG-2."""

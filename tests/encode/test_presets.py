"""The encoder options of spans."""

from types import SimpleNamespace

import pytest

from streamconceal.encode.presets import build_span_config, limit_bit_rate


@pytest.mark.parametrize(
    ("height", "bit_rate", "expected_subq"), [(1088, None, "1"), (1088, 8e6, None), (576, None, None)]
)
def test_fast_search_applies_to_hd_without_a_bit_rate_limit(height, bit_rate, expected_subq):
    header = SimpleNamespace(geometry=SimpleNamespace(height=height))
    assert (
        limit_bit_rate(build_span_config("h264", header, 10), bit_rate).options.get("subq") == expected_subq
    )

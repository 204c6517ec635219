"""Test the derivation of decoding timestamps."""

import pytest

from streamconceal.splice.dts import DtsBounds, constrain_dts, derive_dts


@pytest.mark.parametrize(
    ("pts_values", "expected"),
    [
        pytest.param([50], [50], id="single frame"),
        pytest.param([0, 10, 20], [0, 10, 20], id="no reordering"),
        pytest.param([0, 30, 10, 20], [-10, 0, 10, 20], id="B frames"),
        pytest.param([0, 40, 20, 10, 30], [-20, -10, 0, 10, 20], id="B pyramid"),
        pytest.param([0, 10, 10], [0, 10, 10], id="equal PTS"),
    ],
)
def test_derived_dts_has_minimum_delay(pts_values, expected):
    assert derive_dts(pts_values) == expected


@pytest.mark.parametrize(
    ("dts_values", "first_dts", "resume_dts", "expected"),
    [
        pytest.param([100, 110, 120], None, None, [100, 110, 120], id="no bounds"),
        pytest.param([100, 110, 120], 80, 110, [80, 90, 100], id="original delay from first DTS"),
        pytest.param([100, 110, 120], None, 110, [80, 90, 100], id="original delay from resume DTS"),
        pytest.param([100, 110, 120], 105, 200, [100, 110, 120], id="never raised"),
        pytest.param([100, 110, 120], 100, 110, [100, 108, 109], id="clamped below resume DTS"),
        pytest.param([100, 110, 110], None, None, [100, 109, 110], id="equal DTS"),
    ],
)
def test_constrained_dts_increases_within_bounds(dts_values, first_dts, resume_dts, expected):
    assert constrain_dts(dts_values, DtsBounds(first_dts, resume_dts, 10)) == expected

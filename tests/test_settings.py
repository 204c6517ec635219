"""Construction of Settings from the arguments of the API and the CLI."""

from dataclasses import fields
from inspect import signature
from pathlib import Path

import pytest

from streamconceal import InputError, api
from streamconceal.cli import video
from streamconceal.options import Codec, Method, Mode
from streamconceal.settings import Settings


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"source": "in.ts", "keys": None, "codec": None}, Settings()),
        ({"mode": "live", "method": "aep"}, Settings(Mode.LIVE, Method.AEP)),
        ({"codec": "mpeg2", "quality": 4}, Settings(codec="mpeg2video", quality=4)),
        ({"codec": Codec.HEVC}, Settings(codec="hevc")),
        ({"loss_map": "map.json"}, Settings(loss_map=Path("map.json"))),
        ({"broker": "ipc://broker", "keys": "keys"}, Settings(broker="ipc://broker", keys=Path("keys"))),
    ],
)
def test_arguments_are_converted_to_field_types(arguments, expected):
    assert Settings.from_arguments(arguments) == expected


@pytest.mark.parametrize("name", ["mode", "method", "codec"])
def test_unknown_choice_names_the_parameter_and_the_value(name):
    with pytest.raises(InputError, match=f"unknown {name} 'invalid'"):
        Settings.from_arguments({name: "invalid"})


def test_quick_with_thorough_is_rejected():
    with pytest.raises(InputError, match="quick cannot be combined with thorough"):
        Settings(quick=True, thorough=True)


@pytest.mark.parametrize(
    ("function", "omitted_fields"),
    [(api.repair, {"wait_ms"}), (video.repair, {"wait_ms"}), (api.repair_many, {"wait_ms", "loss_map"})],
)
def test_repair_parameters_match_field_names(function, omitted_fields):
    """from_arguments() matches by name, so it would ignore a renamed parameter."""
    assert {field.name for field in fields(Settings)} - signature(
        function
    ).parameters.keys() == omitted_fields

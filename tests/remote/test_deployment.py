"""The command lines in the shipped service files are valid."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from streamconceal.cli import remote
from streamconceal.remote.sockets import parse_broker_address
from streamconceal.runtime.endpoints import Endpoint

ROOT = Path(__file__).parents[2]


def iter_command_lines(name):
    for path in (ROOT / "services").glob(f"{name}*.env"):
        yield from map(shlex.split, re.findall(r"OPTIONS=(.*)", path.read_text()))
    for line in re.findall(rf"command: \[{name}, (.*)\]", (ROOT / "docker/compose.yaml").read_text()):
        yield shlex.split(line.replace(",", ""))


@pytest.mark.parametrize(("name", "address"), [("broker", "bind"), ("worker", "broker")])
def test_example_command_lines_parse_and_have_required_keys(name, address):
    app = typer.Typer()
    app.command()(getattr(remote, name))
    examples = [
        typer.main.get_command(app).make_context(name, line).params for line in iter_command_lines(name)
    ]
    assert len(examples) >= 3
    for options in examples:
        assert parse_broker_address(options[address], options["keys"]).port == 5570
        assert Endpoint.parse(options["metrics"], "http").port

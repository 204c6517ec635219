"""Checks that the deployment examples use valid sidecar options and addresses."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from streamconceal.cli.sidecar import sidecar
from streamconceal.remote.sockets import parse_broker_address
from streamconceal.runtime.endpoints import Endpoint
from streamconceal.sidecar.udp import UdpAddress

ROOT = Path(__file__).parents[2]


def iter_command_lines():
    text = (ROOT / "services/sidecar-example.env").read_text()
    for source, target, options in re.findall(r"INPUT=(.*)\n#?OUTPUT=(.*)\n#?OPTIONS=(.*)", text):
        yield shlex.split(f"{options} -- {source} {target}")
    (items,) = re.findall(r" +- sidecar\n((?: +- .*\n)+)", (ROOT / "docker/compose.yaml").read_text())
    yield [re.sub(r"\$\{\w+:-(.*)\}", r"\1", item) for item in re.findall(r"- (.*)", items)]


@pytest.mark.parametrize("unit", ["sidecar@", "channels"])
def test_relative_paths_of_the_systemd_unit_resolve_in_its_state_directory(unit):
    settings = dict(
        re.findall(r"(?m)^(\w+)=(.*)", (ROOT / f"services/streamconceal-{unit}.service").read_text())
    )
    assert settings["WorkingDirectory"] == f"/var/lib/{settings['StateDirectory']}"


def test_deployment_examples_have_valid_options_and_addresses():
    app = typer.Typer()
    app.command()(sidecar)
    examples = [
        typer.main.get_command(app).make_context("sidecar", line).params for line in iter_command_lines()
    ]
    assert len(examples) == 4
    for options in examples:
        assert UdpAddress.parse(options["source"], "interface", "source").endpoint.port
        assert UdpAddress.parse(options["target"], "interface", "ttl").endpoint.port
        assert Endpoint.parse(options["metrics"], "http").port
        assert not options["broker"] or parse_broker_address(options["broker"], options["keys"]).port == 5570

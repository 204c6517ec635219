"""Tests of the sidecar's TOML file."""

import traceback
from pathlib import Path

import pytest
import typer

from streamconceal.cli.sidecar import sidecar
from streamconceal.cli.sidecar_arguments import build_sidecar_options
from streamconceal.cli.sidecar_config import ConfigReader
from streamconceal.errors import InputError

CHANNEL = '[channels.a]\ninput = "udp://127.0.0.1:5000"\noutput = "udp://127.0.0.1:5001"\n'
EXAMPLE_PATH = Path(__file__).parents[2] / "services/channels.toml"


@pytest.fixture(scope="module")
def command():
    app = typer.Typer(add_completion=False)
    app.command()(sidecar)
    return typer.main.get_command(app)


@pytest.fixture
def load_config(command, tmp_path):
    def load_text(text, *arguments, encoding="utf-8"):
        (tmp_path / "channels.toml").write_bytes(text.encode(encoding))
        context = command.make_context("sidecar", list(arguments))
        return ConfigReader(context, tmp_path / "channels.toml").load_config()

    return load_text


def test_keys_give_the_same_options_as_the_command_line(command, load_config):
    keys = (
        'bitrate = 2000000\nzero_latency = true\npolicy = "freeze"\nsilence = 2\nprogram = 7\nformat = "ts"'
    )
    config = load_config(
        f'workers = 3\n[defaults]\ngop = 25\npolicy = "drop"\n{CHANNEL}{keys}', "--metrics", "9"
    )
    arguments = (
        "udp://127.0.0.1:5000 udp://127.0.0.1:5001 --gop 25 --bitrate 2M --zero-latency --policy freeze"
    )
    context = command.make_context("sidecar", f"{arguments} --silence 2 --programme 7 --format ts".split())
    assert config.channels["a"].options == build_sidecar_options(context.params)
    assert (config.worker_count, config.metrics_address) == (3, "9")


def test_example_is_read_the_same_with_a_bom_and_crlf(load_config):
    config = load_config(text := EXAMPLE_PATH.read_text())
    assert [channel.options.is_pass_through for channel in config.channels.values()] == [True, True, False]
    assert load_config(text.replace("\n", "  \r\n"), encoding="utf-8-sig") == config
    with pytest.raises(InputError, match="must be UTF-8"):
        load_config(text, encoding="utf-16")


def test_two_channels_can_receive_one_multicast_group(load_config):
    text = CHANNEL.replace("127.0.0.1:5000", "239.255.77.1:5000")
    assert list(load_config(text + text.replace(".a]", ".b]").replace("5001", "5002")).channels) == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "channels: expected 1 to 1000"),
        (f"version = 2\n{CHANNEL}", "version: expected 1, got 2"),
        (f'metrics = "nowhere"\n{CHANNEL}', "metrics: invalid address"),
        (f"{CHANNEL}metrics = 9580", "channels.a.metrics: unknown key; it applies to all channels"),
        (f"{CHANNEL}dealy = 3", "channels.a.dealy: unknown key; did you mean delay?"),
        (f"{CHANNEL}zero-latency = true", "did you mean zero_latency?"),
        (f'{CHANNEL}passphrase = "hunter2"', "channels.a.passphrase: unknown key; add ?passphrase="),
        (f'{CHANNEL}silence = "3"', "channels.a.silence: expected a number, got a string"),
        (f"{CHANNEL}silence = nan", "channels.a.silence: expected a finite number"),
        (f"{CHANNEL}gop = true", "channels.a.gop: expected an integer, got true or false"),
        (f"[defaults]\ngop = 0\n{CHANNEL}", "defaults.gop: "),
        (f'{CHANNEL}codec = "vp9"', "channels.a.codec: "),
        (f'{CHANNEL}mux_rate = "fast"', "channels.a: mux_rate must be from 50k to 200M"),
        (
            f'{CHANNEL}codec = "copy"\nzero_latency = true',
            "channels.a: codec copy cannot be combined with zero_latency",
        ),
        (f'{CHANNEL}broker = "tcp://"', "channels.a.broker: invalid address"),
        (f'{CHANNEL}also = "srt://:9000?passphrase=hunter2"', "channels.a.also: the SRT option passphrase"),
        (f'{CHANNEL}also = ["srt://:9000?passphrase=hunter2"]', "channels.a.also: expected a string"),
        (f'{CHANNEL}also = "srt://:9000?passphrase=hunter2', "invalid TOML"),
        (f'{CHANNEL}also = "rtp://127.0.0.1:4998?fec=1"', "channels.a.also: channels.a.input already uses"),
        (CHANNEL.replace("udp://127.0.0.1:5000", "-"), "channels.a.input: a channel cannot use -"),
        (CHANNEL.replace("udp://127.0.0.1:5001", "out.avi"), "channels.a.output: cannot infer"),
        (
            CHANNEL.replace("udp://127.0.0.1:5001", "127.0.0.1:1?passphrase=a hunter2"),
            "channels.a.output: cannot infer",
        ),
        (CHANNEL.replace("5001", "0"), "channels.a.output: UDP output needs a nonzero port"),
        (CHANNEL.replace("output", "#"), "channels.a.output: the key is required"),
        (CHANNEL.replace(".a]", '."a/b"]'), "channels.'a/b': a name must have"),
        (CHANNEL.replace("[channels.a]", "[[channels]]"), "channels: expected a table, got an array"),
        (
            CHANNEL + CHANNEL.replace(".a]", ".b]"),
            "channels.b.input: channels.a.input already uses the local port",
        ),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_invalid_file_names_the_key_and_no_secret(load_config, text, message):
    with pytest.raises(InputError) as caught:
        load_config(text)
    assert message in str(caught.value)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_channel_option_on_the_command_line_is_rejected(load_config):
    with pytest.raises(InputError, match="set codec in the file"):
        load_config(CHANNEL, "--codec", "copy")

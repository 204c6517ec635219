"""No error message contains the password of a URL."""

import traceback
from contextlib import ExitStack

import pytest
from typer.testing import CliRunner

import streamconceal
from streamconceal.cli.console import print_status
from streamconceal.cli.main import app
from streamconceal.sidecar.input_factory import open_input
from streamconceal.sidecar.options import SidecarOptions

PASSWORD = "hunter2"
URLS = [
    f"rtsp://admin:my {PASSWORD}@127.0.0.1/live",
    f"rtsp://127.0.0.1/user=admin_password={PASSWORD}_channel=1",
]
CALLS = {
    "repair": lambda url: streamconceal.repair(url, "out.ts"),
    "repair to URL": lambda url: streamconceal.repair("in.ts", url),
    "repair_many": lambda url: streamconceal.repair_many(url, "out"),
    "inspect": streamconceal.inspect,
    "frames": lambda url: list(streamconceal.frames(url)),
    "damage": lambda url: streamconceal.damage(url, "out.ts"),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("url", URLS)
def test_file_functions_reject_url_without_repeating_it(tmp_path, monkeypatch, name, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(streamconceal.InputError, match="URL with the scheme rtsp") as caught:
        CALLS[name](url)
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("arguments", [[], ["inspect", "in.ts"], ["sidecar", "-", "-", "--policy"]])
def test_usage_error_contains_no_password(arguments):
    result = CliRunner().invoke(app, [*arguments, URLS[1]])
    assert result.exit_code == 2
    assert "rtsp://127.0.0.1/***" in result.output and PASSWORD not in result.output


@pytest.mark.parametrize("scheme", ["", "rtsps://"])
@pytest.mark.parametrize("url", URLS)
def test_unsupported_sidecar_input_is_not_repeated(scheme, url):
    with ExitStack() as stack, pytest.raises(streamconceal.InputError, match="unsupported input") as caught:
        open_input(stack, SidecarOptions(url.replace("rtsp://", scheme), "-"))
    assert PASSWORD not in str(caught.value)


def test_status_line_contains_no_password(capsys):
    print_status(f"cannot read {URLS[1]}")
    assert capsys.readouterr().err == "cannot read rtsp://127.0.0.1/***\n"

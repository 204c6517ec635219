import cv2
import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from streamconceal import InputError, OutputError, conceal
from streamconceal.cli.image import image
from tests.support.synthetic_images import add_impulses, compute_psnr, make_block_mask, make_scene

IMAGE, LOST = make_scene(), make_block_mask()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENCV_IO_MAX_IMAGE_PIXELS", "1073741824")
    cv2.imwrite("in.png", IMAGE * ~LOST)
    cv2.imwrite("mask.png", LOST * np.uint8(255))
    return tmp_path


def run_command(command_line):
    app = typer.Typer()
    app.command()(image)
    return CliRunner().invoke(app, command_line.split(), catch_exceptions=False).output


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_16_bit_rgba_output_matches_python_api(suffix):
    damaged = np.dstack([make_scene(seed=seed) * np.uint16(257) for seed in range(4)])
    cv2.imwrite("in.png", damaged)
    assert "predictor" in run_command(f"in.png out.{suffix} --mask mask.png --mode live")
    result = cv2.imread(f"out.{suffix}", cv2.IMREAD_UNCHANGED)
    np.testing.assert_array_equal(result, conceal(damaged, LOST, mode="live"))


def test_denoise_runs_without_mask():
    cv2.imwrite("in.png", add_impulses(IMAGE, 0.1))
    assert "rha" in run_command("in.png out.png --denoise")
    assert compute_psnr(cv2.imread("out.png", cv2.IMREAD_UNCHANGED), IMAGE) > 36


@pytest.mark.parametrize(
    ("command_line", "error", "message"),
    [
        ("absent.png out.png --mask mask.png", InputError, "no such file"),
        ("truncated.png out.png --mask mask.png", InputError, "not an image"),
        ("in.png out.png --mask empty.png", InputError, "not an image"),
        ("in.png out.png --mask small.png", InputError, "mask is 8x8"),
        ("in.png out.png", InputError, "--mask and --denoise is required"),
        ("in.png out.jpg --mask mask.png", InputError, "cannot store this image losslessly"),
        ("in.png out.unknown --mask mask.png", InputError, "cannot store this image losslessly"),
        ("in.png small.png --mask mask.png", OutputError, "already exists"),
        ("in.png mask.png --mask mask.png --overwrite", OutputError, "is the input"),
    ],
)
def test_invalid_arguments_raise_error_and_modify_no_file(
    working_directory, capfd, command_line, error, message
):
    (working_directory / "truncated.png").write_bytes((working_directory / "in.png").read_bytes()[:300])
    (working_directory / "empty.png").touch()
    cv2.imwrite("small.png", np.zeros((8, 8), np.uint8))
    before = {path: path.read_bytes() for path in working_directory.iterdir()}
    with pytest.raises(error, match=message):
        run_command(command_line)
    assert {path: path.read_bytes() for path in working_directory.iterdir()} == before
    assert not capfd.readouterr().err

"""`streamconceal image` retains everything in a file except the lost pixels."""

import random
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps

from streamconceal import InputError
from streamconceal.images.file_io import read_image
from tests.cli.test_image_command import run_command
from tests.support.synthetic_images import make_scene

RGBA = np.dstack([make_scene(seed=seed)[:32, :48] for seed in range(4)])
LOST = np.zeros(RGBA.shape[:2], bool)
LOST[8:16, 8:24] = True
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENCV_IO_MAX_IMAGE_PIXELS", "1073741824")
    cv2.imwrite("mask.png", LOST * np.uint8(255))


def repair_image(source, target, mask="mask.png"):
    return run_command(f"{source} {target} --mask {mask} --mode live")


def assert_only_lost_colors_changed(actual, original, color_count, lost=LOST):
    is_changed = np.atleast_3d(np.asarray(actual) != np.asarray(original))
    assert not is_changed[~lost].any()
    assert not is_changed[..., color_count:].any()
    assert is_changed[lost, :color_count].any(0).all()


@pytest.mark.parametrize("target", ["out.png", "out.TIF"])
@pytest.mark.parametrize("source", ["in.png", "in.tiff"])
@pytest.mark.parametrize(("mode", "color_count"), [("L", 1), ("LA", 1), ("RGB", 3), ("RGBA", 3)])
def test_received_pixels_alpha_and_profile_are_retained(mode, color_count, source, target):
    original = Image.fromarray(RGBA).convert(mode)
    original.save(source, icc_profile=PROFILE)
    repair_image(source, target)
    with Image.open(target) as result:
        assert (result.mode, result.info["icc_profile"]) == (mode, PROFILE)
        assert_only_lost_colors_changed(result, original, color_count)


@pytest.mark.parametrize("source", ["in.jpg", "in.webp"])
def test_profile_of_other_formats_is_retained(source):
    Image.fromarray(RGBA[..., :3]).save(source, icc_profile=PROFILE)
    repair_image(source, "out.png")
    with Image.open("out.png") as result:
        assert result.info["icc_profile"] == PROFILE
    with pytest.raises(InputError, match="cannot store this image losslessly"):
        repair_image(source, "out.bmp")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("source", "target"), [("in.png", "out.png"), ("in.png", "out.tif"), ("in.tif", "out.png")]
)
def test_displayed_orientation_is_retained(source, target, orientation):
    original = Image.fromarray(RGBA)
    original.getexif()[274] = orientation
    expected = ImageOps.exif_transpose(original)
    if source == "in.png":
        original.save(source, exif=original.getexif())
    else:
        tifffile.imwrite(source, RGBA, photometric="rgb", extratags=[(274, "H", 1, orientation, False)])
    cv2.imwrite("mask.png", np.zeros(read_image(Path(source))[0].pixels.shape[:2], np.uint8))
    repair_image(source, target)
    with Image.open(target) as result:
        np.testing.assert_array_equal(ImageOps.exif_transpose(result), expected)


def test_pages_and_tags_are_retained_and_a_thumbnail_is_copied():
    pages = [RGBA[..., 0], RGBA[..., :3].astype(np.uint16) * 257, RGBA[:8, :8, 0]]
    with tifffile.TiffWriter("in.tif") as writer:
        for page in pages:
            tags = [(315, "s", 0, "Artist", False)]
            writer.write(page, description="Scan", resolution=(300, 150), extratags=tags, metadata=None)
    repair_image("in.tif", "out.tif")
    with tifffile.TiffFile("out.tif") as file:
        assert [(page.description, page.resolution, page.tags[315].value) for page in file.pages] == [
            ("Scan", (300, 150), "Artist")
        ] * 3
        assert_only_lost_colors_changed(file.pages[0].asarray(), pages[0], 1)
        assert_only_lost_colors_changed(file.pages[1].asarray(), pages[1], 3)
        np.testing.assert_array_equal(file.pages[2].asarray(), pages[2])
    with pytest.raises(InputError, match=r"losslessly: use \.tiff"):
        repair_image("in.tif", "out.png")


def test_multipage_mask_applies_page_by_page():
    masks = np.array([LOST, LOST[::-1]])
    tifffile.imwrite("in.tif", np.array([RGBA[..., 0]] * 2), photometric="minisblack")
    tifffile.imwrite("masks.tif", masks, photometric="minisblack")
    repair_image("in.tif", "out.tif", "masks.tif")
    for page, lost in zip(read_image(Path("out.tif")), masks, strict=True):
        assert_only_lost_colors_changed(page.pixels, RGBA[..., 0], 1, lost)
    with pytest.raises(InputError, match="has 2 pages: expected 1"):
        repair_image("mask.png", "out.png", "masks.tif")


@pytest.mark.parametrize("name", ["in.png", "in.tif"])
@pytest.mark.parametrize("mode", ["1", "P"])
def test_bilevel_and_palette_images_are_read_as_displayed(mode, name):
    original = Image.fromarray(RGBA[..., :3]).convert(mode)
    original.save(name)
    pixels = read_image(Path(name))[0].pixels
    levels = np.atleast_3d(pixels >> 8 * (pixels.itemsize - 1))[..., ::-1]
    np.testing.assert_array_equal(levels, np.atleast_3d(original.convert("L" if mode == "1" else "RGB")))


@pytest.mark.parametrize(
    ("name", "mode", "cause"),
    [("in.png", "RGB", "animated"), ("in.gif", "P", "animated"), ("in.tif", "CMYK", "CMYK")],
)
def test_image_that_would_lose_data_is_rejected(name, mode, cause):
    first, second = (Image.fromarray(pixels).convert(mode) for pixels in (RGBA, RGBA[::-1]))
    first.save(name, save_all=True, append_images=[second])
    with pytest.raises(InputError, match=cause):
        repair_image(name, "out.tif")


def test_tiff_size_limit_is_checked_before_decoding():
    tifffile.imwrite("in.tif", np.zeros((8, 8), np.uint8))
    with tifffile.TiffFile("in.tif", mode="r+") as file:
        for code in (256, 257):
            file.pages[0].tags[code].overwrite(20_000)
    with pytest.raises(InputError, match="the limit is 67,108,864 pixels"):
        read_image(Path("in.tif"))


def test_inverted_mask_is_reported():
    cv2.imwrite("inverted.png", ~LOST * np.uint8(255))
    cv2.imwrite("in.png", RGBA[..., 0])
    assert "probably inverted" in repair_image("in.png", "a.png", "inverted.png")
    cv2.imwrite("in.png", RGBA[..., 0] * LOST)
    assert "inverted" not in repair_image("in.png", "b.png", "inverted.png")
    cv2.imwrite("in.png", RGBA[..., 0] * ~LOST)
    with pytest.raises(InputError, match=r"92% .* probably inverted"):
        repair_image("in.png", "c.png", "inverted.png")
    assert not Path("c.png").exists()


@pytest.mark.parametrize("name", ["in.png", "in.tif"])
def test_corrupt_file_is_read_or_rejected_with_input_error(name):
    exif = b"II*\0" + struct.pack("<IHHHII", 8, 1, 274, 3, 1, 6)
    Image.fromarray(RGBA[:4, :4]).save(name, **({"exif": exif} if name == "in.png" else {}))
    original, rng, rejected_count = Path(name).read_bytes(), random.Random(0), 0
    for _ in range(300):
        data = bytearray(original)
        data[rng.randrange(len(data))] = rng.randrange(256)
        Path(name).write_bytes(data)
        try:
            read_image(Path(name))
        except InputError:
            rejected_count += 1
    assert 0 < rejected_count < 300

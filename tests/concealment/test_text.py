"""Denoising leaves noise-free text unchanged, and still removes noise beside clean regions."""

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from streamconceal import conceal
from tests.support.synthetic_images import add_impulses, compute_psnr, make_scene

LINE = "Dose: 3.14 mg - see i.j; 10.0.0.1, x.y"


def render_text(font_size, line_count, *, is_antialiased=True):
    image = Image.new("L", (22 * font_size, (line_count + 1) * (font_size + 3)), 255)
    draw = ImageDraw.Draw(image)
    draw.fontmode = "L" if is_antialiased else "1"
    draw.multiline_text((4, 4), "\n".join([LINE] * line_count), 0, ImageFont.load_default(font_size))
    return np.array(image)


def denoise(image, **options):
    return conceal(image, np.zeros(image.shape, bool), denoise=True, mode="live", **options)


@pytest.mark.parametrize("is_antialiased", [True, False])
@pytest.mark.parametrize("line_count", [1, 10])
@pytest.mark.parametrize("font_size", [10, 13, 18])
def test_clean_text_is_unchanged(font_size, line_count, is_antialiased):
    text = render_text(font_size, line_count, is_antialiased=is_antialiased)
    for image in (text, 255 - text, text.T.copy()):
        np.testing.assert_array_equal(denoise(image), image)


def test_clean_text_is_unchanged_by_the_deadline_fallback():
    text = render_text(13, 10)
    np.testing.assert_array_equal(denoise(text, deadline=1e-6), text)


def test_noise_on_text_is_removed():
    text = render_text(18, 6)
    noisy = add_impulses(text, 0.05)
    assert compute_psnr(denoise(noisy), text) > compute_psnr(noisy, text) + 5


@pytest.mark.parametrize("rate", [0.03, 0.4])
def test_noise_inside_clean_borders_is_removed(rate):
    clean, noisy = (
        cv2.copyMakeBorder(image, 64, 64, 64, 64, cv2.BORDER_CONSTANT, value=16)
        for image in (make_scene(), add_impulses(make_scene(), rate))
    )
    assert compute_psnr(denoise(noisy), clean) > compute_psnr(noisy, clean) + 8

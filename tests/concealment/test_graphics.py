"""Tests that captions and bars survive temporal and spatial concealment."""

import cv2
import numpy as np
import pytest

from streamconceal.concealment.job import ConcealmentJob, Reference
from streamconceal.concealment.local import LocalConcealer
from streamconceal.options import Method, Mode
from tests.support.streams import render_scene

WIDTH, HEIGHT = 320, 240
CAPTION = np.s_[202:214, 30:150]


def render_planes(time, *, is_new_scene=False, captions=(), letterbox=0, pillarbox=0):
    luma = render_scene(time, WIDTH, HEIGHT, int(is_new_scene))[..., 0] // 2 + (120 if is_new_scene else 40)
    luma[::4] += 8
    for top in captions:
        luma[top : top + 24, 20:160] = 235
        cv2.putText(luma, "Evening news 24", (24, top + 17), cv2.FONT_HERSHEY_SIMPLEX, 0.5, 30, 1)
    luma[:letterbox] = luma[HEIGHT - letterbox :] = luma[:, :pillarbox] = luma[:, WIDTH - pillarbox :] = 16
    return [luma, *np.full((2, HEIGHT // 2, WIDTH // 2), 128, np.uint8)]


def conceal_lower_part(planes, reference_planes):
    lost = np.zeros((HEIGHT, WIDTH), bool)
    lost[64:] = True
    references = [Reference(image, -1.0 - index) for index, image in enumerate(reference_planes)]
    job = ConcealmentJob([np.where(lost, 99, planes[0]), *planes[1:]], lost, references)
    result = LocalConcealer(Method.AUTO, Mode.LIVE)(job)
    assert np.array_equal(result.planes[0][:64], planes[0][:64])
    return result


@pytest.mark.parametrize(
    ("speed", "is_new_scene", "captions"),
    [(2, False, [196]), (2, True, [196]), (0, True, [10, 196])],
    ids=["pan", "cut_after_pan", "cut_after_static_scene_with_logo"],
)
def test_caption_is_kept(speed, is_new_scene, captions):
    planes = render_planes(10, is_new_scene=is_new_scene, captions=captions)
    result = conceal_lower_part(
        planes, [render_planes(10 - speed * age, captions=captions) for age in (1, 2, 3)]
    )
    assert result.is_temporal != is_new_scene
    assert np.mean(result.planes[0][CAPTION] == planes[0][CAPTION]) > 0.9


def test_caption_of_a_single_reference_is_kept_if_a_logo_has_remained():
    planes = render_planes(0, is_new_scene=True, captions=[10, 196])
    result = conceal_lower_part(planes, [render_planes(0, captions=[10, 196])])
    assert np.mean(result.planes[0][CAPTION] == planes[0][CAPTION]) > 0.9


def test_text_in_a_static_scene_does_not_survive_a_cut():
    result = conceal_lower_part(render_planes(0, is_new_scene=True), [render_planes(0, captions=[196])] * 3)
    assert result.planes[0][CAPTION].std() < 20


@pytest.mark.parametrize("is_new_scene", [False, True])
def test_letterbox_is_kept(is_new_scene):
    planes = render_planes(10, is_new_scene=is_new_scene, letterbox=20)
    luma = conceal_lower_part(planes, [render_planes(10 - age, letterbox=20) for age in (1, 2)]).planes[0]
    assert (luma[-20:] == 16).all()
    assert luma[-24:-20].mean() > 50


def test_pillarbox_continues_without_a_reference_and_does_not_darken_the_fill():
    luma = conceal_lower_part(render_planes(0, is_new_scene=True, pillarbox=40), []).planes[0]
    assert (luma[:, :40] == 16).all() and (luma[:, -40:] == 16).all()
    assert luma[:, 40:-40].min() >= 120


def test_letterbox_ends_if_the_received_bar_has_ended():
    result = conceal_lower_part(render_planes(0, is_new_scene=True), [render_planes(0, letterbox=20)])
    assert result.planes[0].min() >= 120

import cv2
import numpy as np
import pytest

from streamconceal import InputError, Reference, conceal
from streamconceal.concealment.smooth_fill import fill_smoothly
from tests.support.synthetic_images import add_impulses, compute_psnr, make_block_mask, make_scene

IMAGE, LOST = make_scene(), make_block_mask()
METHODS = ["auto", "aep", "rha"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("mode", ["live", "standard"])
def test_conceal_outperforms_smooth_fill_and_preserves_received_pixels(method, mode):
    result = conceal(IMAGE * ~LOST, LOST, method=method, mode=mode)
    assert (result == IMAGE)[~LOST].all()
    assert compute_psnr(result, IMAGE) > compute_psnr(fill_smoothly(IMAGE, LOST), IMAGE) + 3


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("denoise", [False, True])
def test_lost_pixel_values_are_ignored_and_inputs_are_not_modified(method, denoise):
    results = []
    for fill_value in (0, 255):
        damaged, lost = np.where(LOST, fill_value, add_impulses(IMAGE, 0.1)), LOST.copy()
        damaged.flags.writeable = lost.flags.writeable = False
        results.append(conceal(damaged, lost, method=method, denoise=denoise))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("dtype", "peak"), [("uint8", 255), ("uint16", 1023), ("uint16", 65535), ("float32", 1)]
)
def test_all_layouts_have_equal_quality_and_preserve_alpha(channels, dtype, peak):
    truth = (np.dstack([IMAGE] * channels) / 255 * peak).astype(dtype)
    damaged = truth * ~LOST[..., None]
    result = conceal(damaged, LOST, mode="live")
    color_count = 1 if channels < 3 else 3
    assert (result.dtype, result.shape) == (truth.dtype, truth.shape)
    assert (result == damaged)[~LOST].all()
    assert (result == damaged)[..., color_count:].all()
    expected = compute_psnr(conceal(IMAGE, LOST, mode="live"), IMAGE)
    assert compute_psnr(result[..., :color_count], truth[..., :color_count], peak) == pytest.approx(
        expected, abs=0.3
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(1, 2), (2, 1), (3, 40), (9, 9), (17, 23), (70, 131)])
@pytest.mark.parametrize("denoise", [False, True])
def test_any_size_and_mask_is_concealed(method, shape, denoise):
    flat = np.full(shape, 90, np.uint8)
    scattered = np.random.default_rng(0).random(shape) < 0.6
    for lost in (scattered, np.ones(shape, bool)):
        lost[0, 0] = False
        result = conceal(flat * ~lost, lost, method=method, mode="live", denoise=denoise)
        assert np.abs(result - 90.0).max() <= 6


def test_completely_lost_image_is_gray_and_intact_image_is_copied():
    assert (conceal(IMAGE, np.ones_like(LOST)) == 128).all()
    result = conceal(IMAGE, np.zeros_like(LOST))
    assert (result == IMAGE).all()
    assert not np.shares_memory(result, IMAGE)


def test_references_outperform_spatial_concealment_on_texture():
    texture = cv2.GaussianBlur(
        np.random.default_rng(0).integers(256, size=(96, 96), dtype=np.uint8), (0, 0), 1
    )
    references = [Reference(texture, -1), Reference(texture, 1)]
    temporal_result = conceal(texture * ~LOST, LOST, references=references)
    assert compute_psnr(temporal_result, texture) > compute_psnr(conceal(texture * ~LOST, LOST), texture) + 10


WHITE = LOST * np.uint8(255)
BLACK, OPAQUE = np.zeros_like(WHITE), np.full_like(WHITE, 255)
SAVED_MASKS = {
    "0/1": LOST.astype(np.uint8),
    "0/255": WHITE,
    "16 bits": LOST * np.uint16(65535),
    "float": LOST.astype(float),
    "lists": LOST.tolist(),
    "rgb": np.dstack([WHITE] * 3),
    "red": np.dstack([WHITE, BLACK, BLACK]),
    "opaque rgba": np.dstack([WHITE] * 3 + [OPAQUE]),
    "white on transparent": np.dstack([WHITE] * 4),
    "jpeg": cv2.imdecode(cv2.imencode(".jpg", WHITE, [cv2.IMWRITE_JPEG_QUALITY, 60])[1], 0),
}


@pytest.mark.parametrize("representation", SAVED_MASKS)
def test_mask_representations_give_identical_output(representation):
    expected = conceal(IMAGE, LOST, mode="live")
    np.testing.assert_array_equal(conceal(IMAGE, SAVED_MASKS[representation], mode="live"), expected)


@pytest.mark.parametrize(
    ("image", "mask", "options", "message"),
    [
        (IMAGE, LOST[:, :90], {}, "mask is 90x96 but the image is 96x96"),
        (IMAGE, LOST[0], {}, "mask has the shape"),
        (IMAGE, np.dstack([BLACK] * 3 + [WHITE]), {}, "transparent or its opaque"),
        (IMAGE, np.dstack([OPAQUE, ~WHITE, ~WHITE]), {}, "ambiguous"),
        (IMAGE, IMAGE, {}, "ambiguous"),
        (IMAGE, np.where(LOST, np.nan, 0), {}, "mask contains NaN"),
        (IMAGE, None, {}, "mask has the unsupported dtype"),
        (IMAGE.astype(np.int32), LOST, {}, "unsupported dtype int32"),
        (np.where(LOST, 0.5, np.nan), LOST, {}, "NaN"),
        (IMAGE.astype(float), LOST, {}, "outside 0 to 1"),
        (np.stack([IMAGE] * 3), LOST, {}, "has the shape"),
        (IMAGE[:0], LOST[:0], {}, "has the shape"),
        (np.broadcast_to(np.uint8(0), (50_000, 50_000)), LOST, {}, "limit"),
        (IMAGE, LOST, {"method": "magic"}, "unknown method"),
        (IMAGE, LOST, {"deadline": float("nan")}, "deadline"),
        (IMAGE, LOST, {"references": [Reference(IMAGE[:50], -1)]}, "a reference is"),
        (IMAGE, LOST, {"references": [Reference(IMAGE, 0)]}, "reference's time"),
        (IMAGE, LOST, {"references": [IMAGE]}, "Reference"),
    ],
)
def test_invalid_input_raises_input_error(image, mask, options, message):
    with pytest.raises(InputError, match=message):
        conceal(image, mask, **options)


def test_nan_is_accepted_in_lost_pixels():
    assert compute_psnr(conceal(np.where(LOST, np.nan, IMAGE / 255), LOST), IMAGE / 255, 1) > 28

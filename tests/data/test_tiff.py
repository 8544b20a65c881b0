"""High-depth, planar and multi-band TIFF."""

import io
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image

from finetune import limits
from finetune.data.decoding import DICOM_ADVICE, UnreadableError, decode, read_high_depth_values, upright_size
from finetune.data.pixel_range import automatic_range
from finetune.utils import console

RGB = np.random.default_rng(0).integers(0, 256, (20, 36, 3), dtype=np.uint8)
DEEP = RGB.astype(np.uint16) * 257
GREY = RGB[..., [0, 0, 0]]
INFRARED = 40 + RGB[..., 0] // 4


@pytest.fixture(autouse=True)
def _no_earlier_warnings(monkeypatch):
    monkeypatch.setattr(console, "_warned", set())


def tiff(values, photometric="rgb", planar=False, **options):
    """Encode an array of shape height x width, or height x width x bands."""
    if values.ndim == 3:
        options["planarconfig"] = "separate" if planar else "contig"
    if planar:
        values = np.moveaxis(values, -1, 0)
    file = io.BytesIO()
    tifffile.imwrite(file, values, photometric=photometric, **options)
    return file.getvalue()


def with_tags(content, **values):
    file = io.BytesIO(content)
    with tifffile.TiffFile(file) as opened:
        for name, value in values.items():
            opened.pages.first.tags[name].overwrite(value)
    return file.getvalue()


def assert_pixels(source, expected, pixel_range=None):
    np.testing.assert_array_equal(decode(source, None, pixel_range).permute(1, 2, 0), expected)
    assert upright_size(source) == expected.shape[:2]


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("values", [RGB, DEEP, RGB / np.float32(255), RGB / 255], ids=lambda values: values.dtype.name)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "lzw", "predictor": True},
        {"compression": "zlib", "tile": (16, 16), "byteorder": ">"},
        {"bigtiff": True},
        {"bigtiff": True, "byteorder": ">"},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error")
def test_colour_is_the_same_however_it_is_stored(values, planar, options, capsys):
    assert_pixels(tiff(values, planar=planar, **options), RGB)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("values", [RGB, DEEP], ids=["8", "16"])
@pytest.mark.parametrize(("photometric", "count"), [("minisblack", 3), ("minisblack", 4), ("rgb", 4), ("rgb", 13)])
def test_the_first_three_bands_are_used_with_one_warning(photometric, count, values, planar, capsys, caplog):
    bands = np.dstack([values, *[values[::-1, :, 0]] * (count - 3)])
    extra_count = count - (3 if photometric == "rgb" else 1)
    content = tiff(bands, photometric, planar, extrasamples=[0] * extra_count)
    assert_pixels(content, RGB)
    assert_pixels(content, RGB)
    assert capsys.readouterr().err.count("bands 1, 2 and 3 are used as red, green and blue") == 1
    assert [record for record in caplog.records if record.name != "finetune"] == []


def test_the_first_of_two_bands_is_grey(capsys):
    assert_pixels(tiff(DEEP[..., :2], "minisblack", extrasamples=[0]), GREY)
    assert "only band 1 is used" in capsys.readouterr().err


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257), np.float32(1 / 255)], ids=["8", "16", "float"])
@pytest.mark.parametrize(("photometric", "count", "picture"), [("rgb", 3, RGB), ("minisblack", 1, GREY)])
@pytest.mark.parametrize("planar", [False, True])
def test_real_alpha_is_composited_on_white(photometric, count, picture, scale, planar, capsys):
    alpha = np.full(RGB.shape[:2], 255, np.uint8)
    alpha[:5] = 0
    expected = picture.copy()
    expected[:5] = 255
    assert_pixels(tiff(np.dstack([RGB[..., :count], alpha]) * scale, photometric, planar, extrasamples=[2]), expected)
    assert capsys.readouterr().err == ""


def test_premultiplied_alpha_is_not_applied_twice():
    values = np.array([[[51, 0, 0, 51], [9, 8, 7, 255]]], np.uint8)
    assert_pixels(tiff(values, extrasamples=[1]), np.array([[[255, 204, 204], [9, 8, 7]]]))


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)], ids=["8", "16"])
def test_alpha_without_an_opaque_pixel_is_dropped(scale, capsys):
    content = tiff(np.dstack([RGB, INFRARED]) * scale, extrasamples=[2])
    assert_pixels(content, RGB)
    assert_pixels(content, RGB)
    assert capsys.readouterr().err.count("no pixel is opaque") == 1


def test_infrared_with_a_saturated_pixel_is_not_blended_in_silence(capsys):
    bands = np.dstack([RGB, INFRARED])
    bands[0, 0, 3] = 255
    decode(tiff(bands, extrasamples=[2]), None)
    assert "translucent by its band 4" in capsys.readouterr().err


def test_min_is_white_is_inverted():
    assert_pixels(tiff(DEEP[..., 0], "miniswhite"), 255 - GREY)


def test_planar_16_bit_cmyk_ignores_the_pixel_range():
    content = tiff(np.dstack([65535 - DEEP, np.zeros_like(DEEP[..., 0])]), "separated", planar=True)
    assert_pixels(content, RGB, pixel_range=(0, 4095))
    assert read_high_depth_values(content) is None


def test_a_16_bit_palette_is_looked_up():
    colormap = np.zeros((3, 65536), np.uint16)
    colormap[:, 1000] = [65535, 257, 0]
    content = tiff(np.full((1, 1), 1000, np.uint16), "palette", colormap=colormap)
    assert_pixels(content, np.array([[[255, 1, 0]]]))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_orientation_is_that_of_an_8_bit_tiff(orientation):
    tag = [(274, "H", 1, orientation)]
    upright = np.asarray(Image.open(io.BytesIO(tiff(RGB, extratags=tag))))
    content = tiff(DEEP, planar=True, extratags=tag)
    assert_pixels(content, upright)
    np.testing.assert_array_equal(read_high_depth_values(content) // 257, upright)


def test_an_8_bit_tiff_is_rotated_once_when_its_alpha_is_dropped():
    content = tiff(np.dstack([RGB, INFRARED]), extrasamples=[2], extratags=[(274, "H", 1, 6)])
    assert_pixels(content, np.rot90(RGB, -1))


def test_only_the_first_page_is_used(capsys):
    file = io.BytesIO()
    tifffile.imwrite(file, np.stack([DEEP, DEEP[::-1]]), photometric="rgb")
    assert_pixels(file.getvalue(), RGB)
    assert "only the first is used" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.float16, np.float64])
def test_the_automatic_range_covers_signed_values_in_the_used_bands_only(dtype, tmp_path):
    values = np.array([[[-100, 0, 70, 120], [70, -100, 0, -120]]], dtype)
    path = tmp_path / "x.tif"
    path.write_bytes(tiff(values, "minisblack", extrasamples=[0] * 3))
    assert automatic_range([str(path)]) == (-100, 70)
    assert_pixels(path, np.array([[[0, 150, 255], [255, 0, 150]]]), pixel_range=(-100, 70))
    with pytest.raises(UnreadableError, match=r"see data\.pixel_range"):
        decode(path, None)


def test_16_bit_colour_without_a_range_keeps_its_high_bytes_as_saved_models_expect():
    assert_pixels(tiff(np.array([[[255, 511, 65280]]], np.uint16)), np.array([[[0, 1, 255]]]))


@pytest.mark.parametrize(("count", "side"), [(2, 16_000), (13, 9_000)])
def test_the_pixel_limit_counts_bands_and_is_checked_from_the_header(count, side):
    content = tiff(np.zeros((2, 2, count), np.uint16), "minisblack")
    with pytest.raises(UnreadableError, match=f"more than {limits.IMAGE_PIXELS // 10**6} megapixels"):
        decode(with_tags(content, ImageWidth=side, ImageLength=side), (2, 2))


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (tiff(DEEP)[:-100], "failed to read"),
        (with_tags(tiff(DEEP, compression="lzw"), ImageLength=40), "strips or tiles are missing"),
        (b"II*\0" + bytes(20), "damaged"),
        (tiff(DEEP[..., 0].astype(np.complex64), "minisblack"), "not integers or floats"),
        (tiff(DEEP, "cielab"), "CIELAB"),
    ],
    ids=["truncated", "strips", "empty", "complex", "lab"],
)
def test_a_tiff_that_cannot_be_used_says_why(content, reason):
    with pytest.raises(UnreadableError, match=reason):
        decode(content, None)


def test_dicom_is_named_with_the_way_to_convert_it():
    with pytest.raises(UnreadableError, match="it is a DICOM file") as caught:
        decode(bytes(128) + b"DICM" + bytes(64), None)
    assert DICOM_ADVICE in f"{caught.value}."


def test_an_ordinary_tiff_does_not_need_tifffile(monkeypatch):
    content = tiff(RGB, compression="lzw")
    monkeypatch.setitem(sys.modules, "tifffile", None)
    assert_pixels(content, RGB)


def test_tifffile_is_imported_only_when_it_is_needed():
    code = "import sys, finetune.data.tiff; sys.exit('tifffile' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

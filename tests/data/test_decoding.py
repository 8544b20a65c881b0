"""The decoder, and the range of deep images."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from kit import SHARED, scene
from PIL import Image, ImageOps

import finetune
from finetune.data import decoding
from finetune.data.decoding import UnreadableError, decode, upright_size
from finetune.data.pixel_range import automatic_range


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_comes_out_upright(orientation, suffix, tmp_path):
    upright = np.zeros((80, 160, 3), np.uint8)
    upright[:40, :80, 0] = upright[40:, :80, 1] = 255
    stored = Image.fromarray(upright)
    stored.getexif()[274] = {6: 8, 8: 6}.get(orientation, orientation)  # the inverse turn
    stored, exif = ImageOps.exif_transpose(stored), Image.Exif()
    exif[274] = orientation
    stored.save(tmp_path / f"x.{suffix}", exif=exif)
    assert upright_size(tmp_path / f"x.{suffix}") == (80, 160)
    assert (decode(tmp_path / f"x.{suffix}", (8, 16)).float() - decode(upright, (8, 16))).abs().mean() < 6


@pytest.mark.parametrize(
    ("image", "suffix", "expected"),
    [
        (Image.fromarray(np.full((4, 4), 32896, np.uint16)), "png", [128] * 3),
        (Image.fromarray(np.full((4, 4), 0.2, np.float32)), "tif", [51] * 3),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "png", [255] * 3),
        (Image.new("LA", (4, 4), (0, 255)), "png", [0] * 3),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "tif", [255, 0, 0]),
        (Image.new("RGB", (4, 4), (0, 0, 255)), "gif", [0, 0, 255]),
        (Image.new("1", (4, 4), 1), "bmp", [255] * 3),
    ],
)
def test_each_mode_keeps_its_brightness_and_colour(image, suffix, expected, tmp_path):
    image.save(tmp_path / f"x.{suffix}")
    assert decode(tmp_path / f"x.{suffix}", (2, 2))[:, 0, 0].tolist() == expected


def test_floats_out_of_range_are_refused_rather_than_clipped():
    with pytest.raises(UnreadableError, match="outside 0 to 1"):
        decode(np.full((4, 4, 3), 200.0), (2, 2))


@pytest.mark.skipif(not (SHARED / "formats").is_dir(), reason="needs the photos in ../shared/formats")
def test_real_rotated_photos_agree():
    pictures = [decode(path, (12, 18)).float() for path in (SHARED / "formats/exif-orientation").glob("*.jpg")]
    assert len(pictures) == 9
    assert all((each - pictures[0]).abs().mean() < 3 for each in pictures)


@pytest.mark.skipif(not (SHARED / "formats").is_dir(), reason="needs the photos in ../shared/formats")
def test_every_real_format_decodes_to_a_picture():
    paths = [str(path) for path in (SHARED / "formats").glob("*/*") if path.suffix in decoding.IMAGE_SUFFIXES]
    flat = [Path(path).name for path in paths if decode(path, (32, 32), automatic_range([path])).float().std() < 1]
    assert (len(paths) > 180, flat) == (True, [])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF"])
def test_each_format_is_read_under_any_name(kind, tmp_path):
    pytest.importorskip("pillow_heif").register_heif_opener()
    picture = scene(np.random.default_rng(0))
    picture.save(tmp_path / "x.Dat", kind)
    assert (decode(tmp_path / "x.Dat", (12, 16)).float() - decode(picture, (12, 16))).abs().mean() < 4


def test_heic_without_its_extra_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_load_formats", lambda: ["JPEG", "PNG"])
    (tmp_path / "x.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
    with pytest.raises(UnreadableError, match="pip install pillow-heif"):
        decode(tmp_path / "x.heic", (2, 2))


def png(width, height, depth, colour_type, content):
    def chunk(name, body):
        return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(content)) + chunk(b"IEND", b"")


def test_the_pixel_limit_lets_a_phones_photo_in_and_refuses_more_from_the_header():
    assert upright_size(png(16320, 12240, 8, 2, b"")) == (12240, 16320)
    for side in (16000, 100_000):
        with pytest.raises(UnreadableError, match="more than 250 megapixels"):
            decode(png(side, side, 8, 2, b""), (2, 2))


def test_the_programs_own_pixel_limit_stays_as_it_was(run, other_photos):
    finetune.load(run.path).predict(other_photos)
    assert Image.MAX_IMAGE_PIXELS == 89_478_485
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(png(16320, 12240, 8, 2, b"")))


def test_a_stricter_limit_of_the_program_holds_for_our_images_too(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(UnreadableError, match="exceeds limit of 2000 pixels"):
        decode(png(100, 100, 8, 2, b""), (2, 2))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"])
def test_pillow_looks_up_its_private_size_check_whenever_it_opens_an_image(kind, monkeypatch):
    """This is the contract that `decoding._patch_pillow_size_check` relies on."""
    file = io.BytesIO()
    Image.new("RGB", (5, 3)).save(file, kind)
    checked_sizes = []
    monkeypatch.setattr(Image, "_decompression_bomb_check", lambda size, **options: checked_sizes.append(size))
    Image.open(file)
    assert (5, 3) in checked_sizes


def test_pillows_default_pixel_limit_is_the_one_that_we_compare_with():
    assert Image.MAX_IMAGE_PIXELS == decoding._PILLOW_DEFAULT_MAX_PIXELS


def test_twelve_bit_colour_keeps_its_low_bits(tmp_path):
    (tmp_path / "x.png").write_bytes(png(1, 1, 16, 2, b"\0" + struct.pack(">3H", 4095, 2048, 100)))
    assert automatic_range([str(tmp_path / "x.png")]) == (0, 4095)
    assert decode(tmp_path / "x.png", (1, 1), (0, 4095)).flatten().tolist() == [255, 128, 6]


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([100, 40000], np.uint16, None),
        ([100, 4000], np.uint16, (0, 4095)),
        ([100] * 401 + [1000] + [100] * 20, np.uint16, (0, 1023)),
        ([0.1, 0.9], np.float32, None),
        ([0.1, 200], np.float32, (0, 255)),
        ([-1000, 3000], np.float32, (-1000, 3000)),
        ([10, 20], np.uint8, None),
    ],
)
def test_one_range_serves_the_whole_data_set(values, dtype, expected, tmp_path):
    for at, value in enumerate(values):
        Image.fromarray(np.full((2, 2), value, dtype)).save(tmp_path / f"{at}.tif")
    assert automatic_range([str(tmp_path / f"{at}.tif") for at in range(len(values))]) == expected


def test_brightness_alone_tells_twelve_bit_classes_apart_and_the_model_keeps_the_range(fit, cli, tmp_path):
    rng = np.random.default_rng(0)
    for at in range(24):
        (folder := tmp_path / "deep" / ["dim", "bright"][at % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, [900, 4000][at % 2], (32, 32), dtype=np.uint16)).save(folder / f"{at}.png")
    assert fit("--data.train=deep").status == 0
    classifier = finetune.load("run")
    assert classifier.architecture.pixel_range == (0, 4095)
    assert [each.label for each in classifier.predict(["deep/dim/0.png", "deep/bright/1.png"])] == ["dim", "bright"]
    assert classifier.predict(np.full((8, 8), 60000, np.uint16))[0].status == "unreadable"
    assert "trained with [0.0, 4095.0]" in cli("test", "run", "--data.test=deep", "--data.pixel_range=[0,9]").err
    assert "from the cache" not in fit("--data.train=deep", "--data.pixel_range=[0,5000]", "--out=set").err
    assert finetune.load("set").architecture.pixel_range == (0, 5000)

"""A model sees an image file, in a form that no vendor refuses."""

import io
import random
import sys

import pytest
from PIL import Image

from agency import Attachment
from agency.tools import Files

from support.helpers import use


def encoded(image, kind="png", **options):
    image.save(output := io.BytesIO(), kind, **options)
    return output.getvalue()


async def read(folder, data, name="a.png"):
    (folder / name).write_bytes(data)
    return await use(Files(folder), action="read", path=name)


def opened(result):
    [attachment] = result.attachments
    return Image.open(io.BytesIO(attachment.data))


@pytest.mark.parametrize("kind", ["png", "jpeg", "gif", "webp"])
async def test_a_small_image_goes_as_it_is_whatever_its_name(tmp_path, kind):
    data = encoded(Image.new("RGB", (30, 20), "red"), kind)
    result = await read(tmp_path, data, "a.txt")
    assert result.text == "a.txt is an image of 30 by 20 pixels."
    assert result.attachments == (Attachment(data, f"image/{kind}"),)


@pytest.mark.parametrize(("mode", "colour"), [("RGB", "gray"), ("L", 128), ("LA", (128, 9)), ("I;16", 32768)])
async def test_a_wide_image_is_scaled_down(tmp_path, mode, colour):
    result = await read(tmp_path, encoded(Image.new(mode, (4000, 10), colour)))
    assert result.text == "a.png is an image of 4000 by 10 pixels. It is shown at 2000 by 5."
    assert opened(result).size == (2000, 5)
    assert opened(result).getpixel((0, 0))[0] == pytest.approx(128, abs=16)


async def test_a_heavy_image_is_made_light(tmp_path, monkeypatch):
    monkeypatch.setattr("agency.tools.files.images._MOST_BYTES", 3000)
    noise = Image.frombytes("RGB", (100, 100), random.Random(0).randbytes(30_000))
    [attachment] = (await read(tmp_path, encoded(noise))).attachments
    assert attachment.media_type == "image/jpeg"
    assert len(attachment.data) <= 3000


async def test_a_photo_is_turned_upright_and_an_animation_is_stilled(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert opened(await read(tmp_path, encoded(Image.new("RGB", (30, 20)), "jpeg", exif=exif))).size == (
        20,
        30,
    )
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    result = await read(tmp_path, encoded(first, "gif", save_all=True, append_images=[second]))
    assert "Its first frame" in result.text
    assert (opened(result).n_frames, opened(result).getpixel((0, 0))) == (1, (255, 0, 0, 255))


@pytest.mark.parametrize("text", ["<html>Not found</html>", "GIF89a is a format from 1989.\n"])
async def test_a_text_with_an_images_name_is_read_as_text(tmp_path, text):
    result = await read(tmp_path, text.encode())
    assert (result.text, result.attachments) == (text, ())


async def test_a_damaged_or_enormous_image_is_not_sent(tmp_path, monkeypatch):
    whole = encoded(Image.linear_gradient("L"))
    for data in (b"\x89PNG and no more", whole[: len(whole) // 2]):
        assert (await read(tmp_path, data)).text == "Error: a.png begins like an image, but is damaged."
    monkeypatch.setattr("agency.tools.files.images._MOST_PIXELS", 255 * 256)
    assert (await read(tmp_path, whole)).text.endswith("pixels, which is too large.")


async def test_without_the_extra_the_model_and_the_user_are_told(tmp_path, monkeypatch, caplog):
    data = encoded(Image.new("RGB", (30, 20)))
    monkeypatch.setitem(sys.modules, "PIL", None)
    result = await read(tmp_path, data)
    assert result.is_error
    assert "a.png is an image, and the user has not installed the 'images' extra." in result.text
    assert "pip install 'agency-llm[images]'" in caplog.text

"""Pictures and clips are read as a viewer shows them, and a bad one is named."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jumar.data.images import data_uri, image_size, read_image
from jumar.data.rows import RowError
from jumar.data.video import probe_video, read_frames
from tests.support.media import every_frame, noise, save_clip, save_picture


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tiff"])
def test_a_photo_taken_on_its_side_is_turned_upright(tmp_path, suffix):
    upright = np.zeros((48, 16, 3), np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(path := str(tmp_path / f"photo.{suffix}"), exif=exif)
    assert image_size(path) == (48, 16)
    assert np.abs(read_image(path).astype(int) - upright).mean() < 3


@pytest.mark.parametrize(
    "mode, colour, suffix, shown",
    [
        ("L", 90, "png", (90, 90, 90)),
        ("I;16", 90 << 8, "png", (90, 90, 90)),
        ("1", 1, "bmp", (255, 255, 255)),
        ("P", (200, 30, 10), "gif", (200, 30, 10)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("LA", (0, 128), "png", (127, 127, 127)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, mode, colour, suffix, shown):
    Image.new(mode, (8, 6), colour).save(path := tmp_path / f"picture.{suffix}")
    for source in (str(path), data_uri(path.read_bytes())):
        assert image_size(source) == (6, 8)
        np.testing.assert_allclose(read_image(source), np.broadcast_to(shown, (6, 8, 3)), atol=1)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "mp4"])
def test_a_missing_or_cut_file_is_named_at_first_sight(tmp_path, suffix):
    path, probe = tmp_path / f"cut.{suffix}", probe_video if suffix == "mp4" else image_size
    with pytest.raises(RowError, match=rf"cut\.{suffix}.*no such file"):
        probe(str(path))
    save_clip(path, [noise(32, 32, seed) for seed in range(9)]) if suffix == "mp4" else save_picture(path)
    path.write_bytes(path.read_bytes()[:-900])
    with pytest.raises(RowError, match=rf"cut\.{suffix}.*damaged"):
        probe(str(path))


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_an_oversized_picture_is_refused_by_its_header(tmp_path, side):
    content = bytearray(Path(save_picture(tmp_path / "huge.png")).read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    with pytest.raises(RowError, match=r"huge\.png.*above the limit"):
        read_image(str(tmp_path / "huge.png"))


@pytest.mark.parametrize("name, codec", [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4")])
def test_frames_read_by_seeking_are_those_read_in_order(tmp_path, name, codec):
    path = save_clip(tmp_path / name, [np.roll(noise(32, 48), shift, 1) for shift in range(40)], codec=codec, g="6")
    info, numbers = probe_video(path), [0, 0, 3, 17, 18, 30, 39]
    assert (info.height, info.width, info.rate) == (32, 48, 10)
    assert info.times == [number / 10 for number in range(40)]
    np.testing.assert_array_equal(list(read_frames(path, numbers)), every_frame(path)[numbers])


def test_times_are_the_frames_own_when_the_rate_varies(tmp_path):
    path = save_clip(tmp_path / "uneven.mp4", [noise(32, 32, seed) for seed in range(4)], stamps=[0, 1, 2, 50], bf="0")
    assert probe_video(path).times == [0, 0.1, 0.2, 5]

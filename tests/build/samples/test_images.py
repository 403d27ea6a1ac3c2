import numpy as np
import pytest
from PIL import Image

from modelport.build.samples.read import read_samples
from modelport.runtime.core.errors import InputError

COLOUR = (200, 100, 50)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        *((f"a.{suffix}", None) for suffix in ("JFIF", "jpe", "avif", "jp2", "pnm", "tga", "ico", "pcx", "qoi", "sgi")),
        ("a.pjpeg", "JPEG"),
        ("a.jpg", "AVIF"),
    ],
)
def test_any_format_of_pillow_gives_the_image(tmp_path, name, format):
    Image.new("RGB", (16, 16), COLOUR).save(tmp_path / name, format)
    assert read_samples(tmp_path)[0].data.getpixel((8, 8)) == pytest.approx(COLOUR, abs=4)


def test_postscript_is_not_opened_under_the_name_of_an_image(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.tga", "EPS")
    with pytest.raises(InputError, match="cannot identify"):
        read_samples(tmp_path)[0]


@pytest.mark.parametrize(
    ("values", "greys"),
    [
        ((-0.02, 0.2, 1.016), (0, 51, 255)),
        ((0, 0.2, 2.5), (0, 51, 255)),
        ((np.nan, 0.2, np.inf), (0, 51, 255)),
        ((0, 10, 51), (0, 10, 51)),
        ((-3, 51, 270.5), (0, 51, 255)),
        ((0, 51 * 257, 65535), (0, 51, 255)),
    ],
)
def test_floats_that_overshoot_white_do_not_darken_the_image(tmp_path, values, greys):
    Image.fromarray(np.array([values], np.float32)).save(tmp_path / "a.tif")
    assert tuple(np.asarray(read_samples(tmp_path)[0].data)[0, :, 0]) == greys

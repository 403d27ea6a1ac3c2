from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from modelport.build.reference.task.proposals import exact_preprocessings
from modelport.runtime.tasks.resizing import resized


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("channels", [1, 3])
def test_an_image_gets_the_very_bytes_that_torch_gives(name, channels):
    """torchvision resizes an image of bytes with this call."""
    random = np.random.default_rng(channels)
    for *old, height, width in np.exp(random.uniform(0.7, 6, (40, 4))).astype(int).tolist():
        pixels = random.integers(0, 256, (channels, *old), np.uint8)
        wanted = torch.nn.functional.interpolate(torch.tensor(pixels[None]), (height, width), mode=name, antialias=True)
        image = Image.fromarray(pixels[0] if channels == 1 else pixels.transpose(1, 2, 0))
        got = np.atleast_3d(resized(image, height, width, f"torch-{name}"))
        np.testing.assert_array_equal(got, wanted[0].permute(1, 2, 0))


@pytest.mark.parametrize(
    ("backend", "resample", "wanted"),
    [("pil", 3, [3]), ("torchvision", 2, ["torch-bilinear"]), ("torchvision", 1, ["torch-lanczos", "torch-bicubic"])],
)
def test_a_model_that_generates_gets_the_filter_of_its_processors_backend(backend, resample, wanted):
    proposals = exact_preprocessings(SimpleNamespace(backend=backend, resample=resample))
    assert list(dict.fromkeys(each.resample for each in proposals)) == wanted

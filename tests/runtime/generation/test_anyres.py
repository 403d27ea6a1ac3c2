from types import SimpleNamespace

import numpy as np
import torch
from transformers.models.llava_onevision.modeling_llava_onevision import LlavaOnevisionModel

from modelport.runtime.generation.anyres import best_fitting_grid, count_packed, pack
from modelport.runtime.generation.rules import ImageTokens


def test_features_are_packed_and_shrunk_as_in_transformers():
    grids = tuple((rows, columns) for rows in range(1, 5) for columns in range(1, 5))
    tokens = ImageTokens(0, (3, 40, 40), 26, 3, grids, most_tiles=4)
    vision = SimpleNamespace(image_size=40, patch_size=8)
    model = SimpleNamespace(
        config=SimpleNamespace(vision_config=vision, image_grid_pinpoints=(40 * np.array(grids)).tolist())
    )
    random, counts = np.random.default_rng(0), []
    for size in map(tuple, random.integers(20, 250, (100, 2)).tolist()):
        tiles = 1 + np.prod(best_fitting_grid(grids, (40, 40), *size))
        features, newline = torch.randn(tiles, 25, 3), torch.randn(3)
        (wanted,), _ = LlavaOnevisionModel.pack_image_features(model, [features], [size], newline, "anyres_max_4")
        ended = torch.cat([features, newline.expand(tiles, 1, 3)], 1).flatten(0, 1)
        np.testing.assert_allclose(pack(tokens, size, ended.numpy()), wanted, atol=1e-5)
        assert count_packed(tokens, size) == len(wanted)
        counts.append(tiles)
    assert max(counts) == 17

"""The seeded nodes that every path is tried on, and the portable path's answers to them."""

import functools

import numpy as np

from tests.native import chained_nodes, nodes
from tests.native.nodes import in_runtime

COUNTS = {
    nodes.product: 130,
    nodes.cache_write: 20,
    nodes.cache_attention: 44,
    nodes.convolution: 70,
    nodes.winograd: 24,
    nodes.attention: 70,
    nodes.spectrum: 30,
    nodes.depthwise: 15,
    nodes.pooling: 15,
    nodes.clear_padding: 10,
    chained_nodes.direct: 90,
    chained_nodes.winograd: 20,
    chained_nodes.depthwise: 36,
    chained_nodes.chain: 80,
    chained_nodes.recurrent: 60,
    chained_nodes.means: 8,
    chained_nodes.moments: 10,
    chained_nodes.norm: 8,
    chained_nodes.resample: 10,
}


@functools.cache
def random_nodes():
    return [draw(np.random.default_rng([seed, count])) for draw, count in COUNTS.items() for seed in range(count)]


@functools.cache
def references():
    return [in_runtime(node, "portable") for node in random_nodes()]

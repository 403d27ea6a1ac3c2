"""The operators for a KV cache in pages, against attention in NumPy."""

import os
from unittest import mock

import numpy as np
import onnx_ir as ir
import pytest

from modelport.backends.onnx.graph.nodes import Writer, clean
from modelport.runtime.engines.kv_cache_names import PAGE_POSITIONS
from modelport.runtime.engines.onnx.kernels import DOMAIN, usable_paths
from modelport.runtime.engines.onnx.kv_cache import memory_of
from modelport.runtime.engines.onnx.runner import open_session
from modelport.runtime.engines.runner import KERNELS, Settings

PLACE, SCALE, NO_ANGLES = 5, 0.3, np.zeros((1, 1, 0), np.float32)


class Layer:
    """One layer's write and attention, on a pool that is at first full of NaN."""

    def __init__(self, path, dtype, heads, key_heads, size, value_size, pages=64):
        self.pool = np.full((pages, PLACE + key_heads * PAGE_POSITIONS * (size + value_size)), np.nan, dtype)
        kinds = dict.fromkeys("qkvb", np.float32) | {"pool": dtype, "table": np.int64, "lengths": np.int64}
        q, k, v, bias, pool, table, lengths = inputs = [
            ir.val(name, ir.DataType.from_numpy(np.dtype(kind))) for name, kind in kinds.items()
        ]
        graph = ir.Graph(inputs, [], nodes=[end := ir.node("Identity", [q])], opset_imports={"": 18, DOMAIN: 1})
        write, ending = Writer(end), f"Fp{8 * np.dtype(dtype).itemsize}"
        layout = {"place": PLACE, "key_heads": key_heads, "size": size, "value_size": value_size}
        pages = NO_ANGLES, NO_ANGLES, pool, table
        written = write(f"{DOMAIN}.PagedWrite{ending}", k, v, *pages, lengths, offsets=[0, 0], **layout)
        own = {"heads": heads, "offsets": [0], "scale": SCALE, "guarded": 0}
        graph.outputs.append(write(f"{DOMAIN}.PagedAttention{ending}", q, *pages, written, bias, **own, **layout))
        graph.outputs[0].dtype, graph.outputs[0].name, graph.name = ir.DataType.FLOAT, "result", "layer"
        clean(model := ir.Model(graph, ir_version=10))
        with mock.patch.dict(os.environ, MODELPORT_KERNELS=path):
            self._session = open_session(ir.to_proto(model).SerializeToString(), Settings(2, options={KERNELS: True}))

    def __call__(self, q, k, v, bias, table, lengths):
        binding = self._session.io_binding()
        given = {"q": q, "k": k, "v": v, "b": bias, "table": np.int64(table), "lengths": np.int64(lengths)}
        given = {name: np.ascontiguousarray(array) for name, array in given.items()}
        for name, array in given.items():
            binding.bind_cpu_input(name, array)
        binding.bind_input("pool", *memory_of(self.pool))
        binding.bind_output("result")
        self._session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]


def attention(q, k, v, bias, heads, key_heads):
    q = q.reshape(len(q), heads, -1).transpose(1, 0, 2)
    k, v = (x.reshape(len(x), key_heads, -1).transpose(1, 0, 2).repeat(heads // key_heads, 0) for x in (k, v))
    scores = SCALE * q.astype(np.float64) @ k.transpose(0, 2, 1) + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(q.shape[1], -1)


@pytest.mark.parametrize("path", usable_paths())
@pytest.mark.parametrize("seed", range(6))
def test_attention_is_right_and_the_same_in_any_chunks_and_company(path, seed):
    random, dtype = np.random.default_rng(seed), (np.float16, np.float32)[seed % 2]
    key_heads, group, size, value_size = (int(random.choice(each)) for each in ([1, 3], [1, 4, 5], [7, 32], [16, 21]))
    heads, window = key_heads * group, random.choice([40, 999])
    layer, free = Layer(path, dtype, heads, key_heads, size, value_size), iter(random.permutation(64))
    lengths, last, wanted = [int(random.integers(257, 600)), int(random.integers(2, 70))], [], []
    for length in lengths:
        widths = heads * size, key_heads * size, key_heads * value_size
        q, k, v = (random.standard_normal((1, length, width)).astype(dtype).astype(np.float32) for width in widths)
        distances = np.subtract.outer(np.arange(length), np.arange(length))
        slopes = random.uniform(0, 0.1, (1, heads if seed > 2 else 1, 1, 1))
        bias = np.where((distances >= 0) & (distances < window), -slopes * distances, -np.inf).astype(np.float32)
        tables = [[next(free) for _ in range(0, length, PAGE_POSITIONS)] for _ in range(2)]
        whole = layer(q, k, v, bias, tables[:1], [length])
        np.testing.assert_allclose(whole[0], attention(q[0], k[0], v[0], bias[0], heads, key_heads), atol=2e-5)
        start = 0
        for end in sorted({*random.integers(1, length, 4), length - 1}):
            chunk = (each[:, start:end] for each in (q, k, v))
            assert np.array_equal(layer(*chunk, bias[..., start:end, :end], tables[1:], [end]), whole[:, start:end])
            start = end
        padded = np.pad(bias[..., -1:, :], [(0, 0)] * 3 + [(lengths[0] - length, 0)], constant_values=np.nan)
        last.append((q[:, -1:], k[:, -1:], v[:, -1:], padded, [np.resize(tables[1], 19)]))
        wanted.append(whole[:, -1:])
    assert np.array_equal(layer(*map(np.concatenate, zip(*last, strict=True)), lengths), np.concatenate(wanted))
    assert np.isnan(layer.pool[:, :PLACE]).all() and np.isnan(layer.pool[list(free)]).all()


@pytest.mark.parametrize(
    ("table", "lengths", "reason"),
    [
        ([[4]], [2], "outside the pool"),
        ([[-1]], [2], "outside the pool"),
        ([[0]], [33], "longer than its pages"),
        ([[0]], [1], "does not fit"),
        ([[0]], [3], "does not fit"),
        ([[0]], [2, 2], "must have a length"),
    ],
)
def test_a_page_table_that_does_not_fit_is_refused(table, lengths, reason):
    rows = np.zeros((1, 2, 8), np.float32)
    with pytest.raises(Exception, match=reason):
        Layer(usable_paths()[0], np.float32, 1, 1, 8, 8, 4)(
            rows, rows, rows, np.zeros((1, 1, 2, 2), "f"), table, lengths
        )

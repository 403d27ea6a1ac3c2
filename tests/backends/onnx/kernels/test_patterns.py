"""What the passes find in real exports, that they keep the numbers, and that they decline where it is unsafe."""

from collections import Counter

import numpy as np
import onnx
import pytest
import torch
import transformers
from torch import nn

from modelport.backends.onnx.graph.files import load_model, save_model
from modelport.backends.onnx.kernels import mixed, uniform
from modelport.backends.onnx.rewrites.tidy import tidy
from modelport.backends.onnx.sessions import open_call
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.rows import SKIP_PADDING
from modelport.runtime.core.signature import Signature, TensorSpec
from tests.backends.onnx.graphs import Graph, assert_close, noise


def exported(folder, model, example, axes, dynamo=False, opset=18):
    path = folder / "source.onnx"
    if dynamo:
        sizes = {"dynamic_shapes": [dict.fromkeys(axes, torch.export.Dim.AUTO) for _ in example]}
    else:
        sizes = {"dynamic_axes": {name: {axis: f"axis{axis}" for axis in axes} for name in example}}
    arguments = tuple(map(torch.from_numpy, example.values()))
    torch.onnx.export(
        model.eval(), arguments, path, input_names=list(example), dynamo=dynamo, opset_version=opset, **sizes
    )
    graph = load_model(path)
    for value in graph.graph.inputs:
        value.shape = type(value.shape)([f"axis{n}" if n in axes else size for n, size in enumerate(value.shape)])
    tidy(graph)
    save_model(graph, folder / "tidy.onnx")
    return Graph(folder / "tidy.onnx")


def lowered(graph, *calls):
    """The operators, once it is shown to give the same answers with the kernels and without them."""
    result = graph.through(uniform)
    for kernels in (True, False):
        call = open_call(result.path, 2, kernels)
        for inputs in calls:
            for got, want in zip(call(inputs), graph(**inputs), strict=True):
                assert_close(got, want)
    return Counter({name.removesuffix("Fp32"): count for name, count in result.operators.items()}), result


def attributes_of(graph, operator):
    nodes = [node for node in graph.proto.graph.node if node.op_type.startswith(operator)]
    return [{each.name: onnx.helper.get_attribute_value(each) for each in node.attribute} for node in nodes]


def sentences(*lengths, seed=0):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    return {"ids": np.random.default_rng(seed).integers(1, 50, mask.shape) * mask, "mask": mask}


class Text(nn.Module):
    def __init__(self, config, kind=transformers.AutoModel):
        super().__init__()
        torch.manual_seed(0)
        self.model = kind.from_config(config)
        for parameter in self.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask)[0]


SIZES = {
    "vocab_size": 50,
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 100,
}
T5 = {"vocab_size": 50, "d_model": 96, "d_kv": 20, "d_ff": 100, "num_layers": 2, "num_heads": 4}
TRANSFORMERS = {
    "bert": lambda: Text(transformers.BertConfig(**SIZES)),
    "eager bert": lambda: Text(transformers.BertConfig(**SIZES, attn_implementation="eager")),
    "llama": lambda: Text(transformers.LlamaConfig(**SIZES, num_key_value_heads=2, use_cache=False)),
    "gpt2": lambda: Text(transformers.GPT2Config(vocab_size=50, n_embd=96, n_layer=2, n_head=3, use_cache=False)),
    "t5": lambda: Text(
        transformers.T5Config(**T5, feed_forward_proj="gated-gelu"), transformers.AutoModelForTextEncoding
    ),
}


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *((name, {}) for name in TRANSFORMERS),
        ("bert", {"dynamo": True}),
        ("llama", {"dynamo": True}),
        ("bert", {"opset": 14}),
    ],
)
def test_a_transformers_block_becomes_five_operators(tmp_path, name, how):
    graph = exported(tmp_path, TRANSFORMERS[name](), sentences(7, 4), (0, 1), **how)
    found, result = lowered(graph, sentences(9), sentences(3, 30, 17))
    products = attributes_of(result, "Product")
    assert (found["Attention"], len(products)) == (2, 8), found
    assert sum(each["norm"] > 0 for each in products) == 4
    assert sum(each["activation"] > 0 for each in products) == 2
    assert sum(each["gated"] for each in products) == 2 * (name in ("llama", "t5"))
    assert not found["Softmax"] + found["Split"] + found["Erf"] + found["Tanh"] + found["Sigmoid"], found
    if name == "llama":
        assert [(each["heads"], each["key_heads"]) for each in attributes_of(result, "Attention")] == [(4, 2)] * 2
    else:
        assert found["Transpose"] <= 2 * (name == "t5"), found


def test_pytorchs_own_attention_is_found_with_its_heads_along_the_batch(tmp_path):
    class Attending(nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, x)[0]

    found, _ = lowered(exported(tmp_path, Attending(64, 4), {"x": noise(9, 2, 64)}, ()), {"x": noise(9, 2, 64, seed=1)})
    assert found["Attention"] == 1


class Blocks(nn.Module):
    """A ResNet's stem and block, a MobileNet's, and a ConvNeXt's."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 7, 2, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.main = nn.Sequential(nn.Conv2d(32, 32, 3, 2, 1), nn.ReLU(), nn.Conv2d(32, 48, 3, 1, 2, 2, groups=2))
        self.shortcut = nn.Conv2d(32, 48, 1, 2)
        self.mobile = nn.Sequential(nn.Conv2d(48, 96, 1), nn.SiLU(), nn.Conv2d(96, 96, 3, 1, 1, groups=96), nn.ReLU6())
        self.mix = nn.Sequential(nn.LayerNorm(96), nn.Linear(96, 64), nn.GELU(), nn.Linear(64, 96))

    def forward(self, x):
        x = self.stem(x)
        x = self.mobile((self.main(x) + self.shortcut(x)).relu())
        x = x + self.mix(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return nn.functional.adaptive_avg_pool2d(x, 1).flatten(1)


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_convolutional_network_of_any_size_stays_channels_last(tmp_path, dynamo):
    graph = exported(tmp_path, Blocks(), {"x": noise(2, 3, 40, 48)}, (0, 2, 3), dynamo)
    found, _ = lowered(graph, {"x": noise(1, 3, 33, 61, scale=9)}, {"x": noise(3, 3, 20, 17)})
    assert [found[name] for name in ("Direct", "Convolution", "Product", "ChainedDepthwise")] == [3, 2, 2, 1], found
    assert found["Transpose"] <= 2 and not found["Relu"] + found["Clip"] + found["Add"] + found["Sigmoid"], found


def test_a_network_whose_sizes_are_all_fixed_runs_without_the_kernels_too(tmp_path):
    stem = nn.Sequential(nn.Conv2d(1, 96, 3, 2), nn.ReLU(), nn.Conv2d(96, 96, 3, 2), nn.Flatten(2), nn.Linear(72, 128))
    found, _ = lowered(exported(tmp_path, stem, {"x": noise(1, 1, 35, 40)}, ()), {"x": noise(1, 1, 35, 40, seed=1)})
    assert found["Direct"] == 2, found


class Spectra(nn.Module):
    def __init__(self, length, hop, finish):
        super().__init__()
        self.length, self.hop, self.finish = length, hop, finish

    def forward(self, x):
        return self.finish(
            torch.stft(x, self.length, self.hop, window=torch.hann_window(self.length), return_complex=False)
        )


@pytest.mark.parametrize(
    ("length", "hop"), [(64, 16), (243, 100), (400, 160), (500, 125), (510, 127), (512, 128), (1024, 333)]
)
@pytest.mark.parametrize("is_power", [False, True])
def test_a_transform_of_any_smooth_length_becomes_an_fft(tmp_path, length, hop, is_power):
    model = Spectra(length, hop, (lambda parts: parts.square().sum(-1)) if is_power else (lambda parts: parts))
    found, result = lowered(exported(tmp_path, model, {"x": noise(2, 3000)}, (0, 1)), {"x": noise(3, 4321)})
    (spectrum,) = attributes_of(result, "Spectrum")
    assert (spectrum["hop"], spectrum["power"]) == (hop, is_power)
    assert not found["MatMul"] + found["Conv"] + found["Direct"]


def test_a_length_with_a_large_prime_factor_and_a_learnt_basis_are_left_as_convolutions(tmp_path):
    turns = 2 * np.pi * np.outer(np.arange(33), np.arange(64)) / 64
    learnt = np.concatenate([np.cos(turns), -np.sin(turns)])[:, None].astype(np.float32) + noise(66, 1, 64, scale=1e-4)
    graph = Graph.parse(tmp_path, "(float[n,1,t] x) => (float[n,66,f] y) { y = Conv<strides=[16]>(x, w) }", w=learnt)
    assert not lowered(graph, {"x": noise(2, 1, 500)})[0]["Spectrum"]
    graph = exported(tmp_path, Spectra(2 * 37, 16, lambda parts: parts), {"x": noise(2, 900)}, (0, 1))
    assert not lowered(graph, {"x": noise(1, 700)})[0]["Spectrum"]


@pytest.mark.parametrize(
    ("text", "operators"),
    [
        # Not quite a GELU, and more than a SiLU.
        ("e = Erf(p) s = Add(e, one) y = Mul(p, s)", {"Direct": 1}),
        ("s = Sigmoid(p) m = Mul(p, s) y = Mul(m, m)", {"Direct": 1}),
        # Something else reads the value before the activation.
        ("r = Relu(p) c = CumSum(p, zero) y = Sub(r, c)", {"Product": 1, "CumSum": 1, "Chain": 1}),
        # A residual after a ReLU must not be clipped with it.
        ("r = Relu(p) y = Add(r, x)", {"Direct": 1}),
        # This residual repeats along an inner axis.
        ("m = ReduceMean(x, axis) y = Add(p, m)", {"Direct": 1, "ReduceMean": 1}),
        ("y = Mul(p, p)", {"Direct": 1}),
        ("y = Add(p, p)", {"Direct": 1}),
    ],
)
def test_what_a_products_own_epilogue_would_compute_otherwise_becomes_a_chain(tmp_path, text, operators):
    numbers = {"one": 1.0, "zero": np.int64(0), "axis": np.array([1])}
    used = {name: value for name, value in numbers.items() if name in text}
    graph = Graph.parse(
        tmp_path, f"(float[n,t,64] x) => (float[n,t,64] y) {{ p = MatMul(x, w) {text} }}", w=noise(64, 64), **used
    )
    found, _ = lowered(graph, {"x": noise(2, 3, 64)})
    assert found == operators


def test_a_norm_that_is_also_an_output_and_a_layer_inside_a_branch_keep_their_values(tmp_path):
    text = """(float[n,64] x, bool c) => (float[n,64] y, float[n,64] u) {
        u = LayerNormalization(x, scale)
        p = MatMul(u, w)
        y = If(c) <then_branch = a () => (float[n,64] i) { q = MatMul(u, w) i = Add(q, p) },
                   else_branch = b () => (float[n,64] j) { j = Neg(p) }> }"""
    graph = Graph.parse(tmp_path, text, w=noise(64, 64), scale=noise(64))
    found, _ = lowered(graph, *({"x": noise(5, 64), "c": np.array(side)} for side in (True, False)))
    assert found["ProductAndNorm"] == 1 and not found["LayerNormalization"]


def test_a_graph_with_nothing_for_the_kernels_is_declined(tmp_path):
    graph = Graph.parse(tmp_path, "(float[n,8] x) => (float[n,8] y) { y = MatMul(x, w) }", w=noise(8, 8))
    assert "no large matrix product" in graph.through(uniform).built.declined


def test_padding_is_skipped_and_a_sentence_gets_the_same_answer_in_any_batch(tmp_path):
    graph = exported(tmp_path, TRANSFORMERS["bert"](), sentences(7, 4), (0, 1))
    inputs = tuple(TensorSpec(name, "int64", ("axis0", "axis1")) for name in ("ids", "mask"))
    signature = Signature(inputs, (TensorSpec("hidden", "float32", ("axis0", "axis1", 96)),))
    samples = [sentences(5 + seed, seed=seed) for seed in range(16)]
    result = graph.through(mixed, samples, signature=signature, padding_mask="mask")
    assert result.built.skipped_padding == "mask" and "8 of 8 layers in int8" in result.built.note
    batch = sentences(4, 20, 11)
    for kernels in (True, False):
        call = open_call(result.path, 2, kernels)
        (together,) = call(batch | {SKIP_PADDING: np.array(True)})
        (alone,) = call({name: array[2:, :11] for name, array in batch.items()})
        assert np.abs(call(batch)[0] - graph(**batch)[0]).max() < 0.15  # Unless it is asked, it computes the padding.
        assert not together[batch["mask"] == 0].any()
        np.testing.assert_allclose(together[2, :11], alone[0], atol=0 if kernels else 0.05)
        assert np.abs(together - graph(**batch)[0])[batch["mask"] == 1].max() < 0.15


def test_only_the_layer_that_int8_would_ruin_gets_wider_arithmetic(tmp_path):
    """The third layer reads small differences of large numbers."""
    spread = noise(64, 128, seed=2) + noise(64, 1, seed=1, scale=300) * np.repeat(np.sign(noise(64, seed=5)), 2)
    difference = np.repeat(noise(64, 64, seed=3), 2, 0) * np.tile(np.float32([[1], [-1]]), (64, 1))
    text = """(float[n,64] x) => (float[n,64] y) {
        a = MatMul(x, u) r = Relu(a) b = MatMul(r, v) c = MatMul(b, w) y = MatMul(c, u) }"""
    graph = Graph.parse(tmp_path, text, u=noise(64, 64) / 8, v=spread, w=difference)
    result = graph.through(mixed, [{"x": noise(64, 64, seed=seed)} for seed in range(8)], gate=Gate(min_snr=19))
    kinds = [node.op_type for node in result.proto.graph.node]
    assert ["Int8" in kind for kind in kinds[::3]] == [True, True] and "Int8" not in kinds[2], result.built.note
    x = noise(200, 64, seed=99)
    got, want = open_call(result.path, 2, kernels=True)({"x": x})[0], graph(x=x)[0]
    assert (np.square(got - want).mean(0) < 10**-1.9 * want.var(0)).all()

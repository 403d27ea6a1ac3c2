"""Single operators in the real ONNX Runtime: this CPU's paths and the functions, against the portable path."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

from modelport.backends.onnx.kernels.functions.define import BODIES, OVERLOADED
from modelport.backends.onnx.kernels.fused import new_layer
from modelport.backends.onnx.kernels.operators import NO_MASK, NO_TERM, Activation, Arithmetic, Epilogue
from modelport.backends.onnx.kernels.packing import constant_operands, operator_of, pack
from modelport.build.quantize.blocks import round_in_blocks
from modelport.build.quantize.groups import round_in_groups
from modelport.runtime.engines.onnx.kernels import usable_paths
from modelport.runtime.system.cpu import this_cpu
from tests.native.draws import random_nodes, references
from tests.native.nodes import Node, assert_agrees, in_runtime


def plain_product(source, weight, arithmetic, epilogue=None):
    layer = dataclasses.replace(new_layer(weight, None), epilogue=epilogue or Epilogue())
    constants = constant_operands(layer, packed := pack(layer, arithmetic))
    operator, attributes = operator_of(layer, packed, gives_norm=False)
    return Node(operator, [source, *constants[:3], NO_TERM, NO_MASK, *constants[3:]], attributes)


def test_the_random_nodes_cover_every_operator():
    assert {node.operator for node in random_nodes()} == {*BODIES, *OVERLOADED}


def test_the_library_takes_the_widest_instructions_that_the_cpu_has():
    flags = {"avx512_bf16": "avx512-bf16", "avx512_vnni": "avx512-vnni", "avx_vnni": "avx-vnni", "avx512f": "avx512"}
    flags |= {"avx2": "avx2", "i8mm": "neon-i8mm", "asimddp": "neon-dot"}
    assert usable_paths() == (*(path for flag, path in flags.items() if flag in this_cpu().features), "portable")


@pytest.mark.parametrize("path", usable_paths()[:-1])
def test_a_path_agrees_with_the_portable_one(path):
    for node, expected in zip(random_nodes(), references(), strict=True):
        assert_agrees(node, in_runtime(node, path), expected)


def test_the_functions_agree_with_the_kernels():
    """With fixed sizes, the runtime also infers shapes through the branches that are not taken."""
    for number, (node, expected) in enumerate(zip(random_nodes(), references(), strict=True)):
        if node.is_finite:
            assert_agrees(node, in_runtime(node, None, static=number % 2, opset=18 + number % 6), expected)


@pytest.mark.parametrize("path", [*usable_paths(), None])
@pytest.mark.parametrize("arithmetic", Arithmetic)
def test_a_nan_spoils_its_own_row_and_no_other(arithmetic, path):
    rng = np.random.default_rng(0)
    source, weight = rng.standard_normal((2, 9, 70), np.float32)[0], rng.standard_normal((70, 20), np.float32)
    (clean,) = in_runtime(plain_product(source, weight, arithmetic), path)
    source[2, 69], source[5, 0], source[7] = np.nan, np.inf, 1e6 * source[7]
    (result,) = in_runtime(plain_product(source, weight, arithmetic), path)
    assert not np.isfinite(result[[2, 5]]).any()
    assert np.array_equal(np.delete(result, [2, 5, 7], 0), np.delete(clean, [2, 5, 7], 0))


@pytest.mark.parametrize("path", usable_paths())
@pytest.mark.parametrize("arithmetic", [each for each in Arithmetic if "int" in each.precision])
def test_the_largest_inputs_times_the_largest_weights_do_not_saturate(arithmetic, path):
    source = np.ones((7, 16384), np.float32)
    source[:, 0] = 0
    weight = np.ones((16384, 2), np.float32) * np.float32([1, -1])
    (result,) = in_runtime(plain_product(source, weight, arithmetic), path)
    np.testing.assert_allclose(
        result, source @ weight, rtol=0.03 if arithmetic.name[4:] in ("_BLOCKS", "_GROUPS") else 1e-3
    )


@pytest.mark.parametrize("path", usable_paths())
@pytest.mark.parametrize("arithmetic", [Arithmetic.INT8_GROUPS, Arithmetic.INT4_GROUPS])
def test_a_row_times_groups_is_the_same_alone_and_among_others(arithmetic, path):
    source, weight = np.split(np.random.default_rng(0).standard_normal((900, 77), np.float32), [7], 1)
    (together,) = in_runtime(plain_product(source.T.copy(), weight, arithmetic), path)
    assert np.array_equal(in_runtime(plain_product(source.T[3:4].copy(), weight, arithmetic), path)[0], together[3:4])


@pytest.mark.parametrize(("bits", "least_db"), [(8, 44), (4, 20)])
def test_rounding_in_groups_against_a_sample_lowers_the_error_on_other_rows(bits, least_db):
    rng = np.random.default_rng(0)
    weight, mixing = rng.standard_normal((100, 40), np.float32), rng.standard_normal((30, 100), np.float32)
    sample, rows = (rng.standard_normal((2, 2000, 30), np.float32) @ mixing).astype(np.float32)

    def snr_db(groups):
        error = rows @ (groups.whole()[:100] * groups.scales - weight)
        return 10 * np.log10(np.square(rows @ weight).sum() / np.square(error).sum())

    assert least_db < snr_db(round_in_groups(weight, bits)) < snr_db(round_in_groups(weight, bits, sample)) - 3


@pytest.mark.parametrize("path", usable_paths())
def test_a_cache_in_fp16_rounds_as_numpy_does(path):
    edges = [0, 2**-25, 2**-24, 3 * 2**-25, 2**-14, 1 + 2**-11, 1 + 3 * 2**-11, 65504, 65519.9, 65520, np.inf, np.nan]
    values = np.float32([*edges, *np.geomspace(1e-9, 1e5, 500)]) * np.float32([[[1], [-1]]])
    caches, angles = [np.zeros((1, 1, 2, 512), np.float16)] * 2, [np.zeros((1, 1, 0), np.float32)] * 2
    node = Node("CacheWriteFp16", [values, values, *angles, *caches, np.array([0])], {"offsets": [0, 0]})
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(in_runtime(node, path)[1][0], values.astype(np.float16))


@pytest.mark.parametrize("has_sample", [False, True])
def test_no_set_of_a_block_can_leave_16_bits(has_sample):
    rng = np.random.default_rng(0)
    weight = (rng.standard_t(2, (203, 50)) + rng.choice([-3, 0, 3], 50)).astype(np.float32)
    blocks = round_in_blocks(
        weight, rng.standard_normal((300, 5)) @ rng.standard_normal((5, 203)) if has_sample else None
    )
    sets = np.pad(blocks.values, [(0, 5), (0, 0)]).astype(int).reshape(-1, 4, 2, 2, 50)
    assert 255 * np.maximum(sets, 0).sum((1, 3)).max() <= 32767
    assert 255 * np.minimum(sets, 0).sum((1, 3)).min() >= -32768
    assert np.square(blocks.whole() * blocks.scales - weight).sum() < 3e-3 * np.square(weight).sum()


@pytest.mark.parametrize("path", usable_paths())
def test_the_activations_are_right_from_tiny_inputs_to_huge_ones(path):
    import torch

    x = np.concatenate([np.linspace(-9, 9, 2001), *(sign * np.geomspace(1e-20, 1e30, 99) for sign in (1, -1))])
    exact = torch.from_numpy(x)
    for epilogue, want in (
        (Epilogue(Activation.GELU), torch.nn.functional.gelu(exact)),
        (Epilogue(Activation.SWISH), torch.nn.functional.silu(exact)),
    ):
        node = plain_product(x[:, None].astype(np.float32), np.ones((1, 1), np.float32), Arithmetic.FP32, epilogue)
        np.testing.assert_allclose(in_runtime(node, path)[0][:, 0], want, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("length", [2, 15, 62, 400, 500, 510, 512, 1000, 3072])
def test_the_spectrum_is_numpys(length):
    signal = np.random.default_rng(length).standard_normal((2, 3 * length), np.float32)
    attributes = {"length": length, "hop": length, "bins": length // 2 + 1, "power": 0}
    (parts,) = in_runtime(Node("Spectrum", [signal, np.ones(length, np.float32)], attributes), usable_paths()[0])
    want = np.fft.rfft(signal.reshape(2, 3, length).astype(np.float64)).transpose(0, 2, 1)
    np.testing.assert_allclose(parts, np.concatenate([want.real, want.imag], 1), rtol=0, atol=2e-6 * length**0.5)
    assert not np.signbit(parts[:, length // 2 + 1]).any()


def test_an_input_of_the_wrong_width_is_refused_by_name():
    node = plain_product(np.ones((2, 9), np.float32), np.ones((8, 4), np.float32), Arithmetic.INT8)
    with pytest.raises(Exception, match="ProductInt8: the input does not have as many channels as the weights"):
        in_runtime(node, "portable")


def test_the_files_of_version_1_keep_giving_their_answers():
    """They have a node of each operator, with its inputs and its outputs as they were when it was added."""
    from tests.native.released import replay

    files = sorted(Path(__file__).parent.glob("version-1*.onnx"))
    for path in (*usable_paths(), None):
        assert {name for file in files for name in replay(file, path)} == {*BODIES, *OVERLOADED}


@pytest.mark.parametrize("path", usable_paths())
def test_beams_that_share_one_inputs_keys_get_what_copies_of_them_give(path):
    rng, angles = np.random.default_rng(0), [np.zeros((1, 1, 0), np.float32)] * 2
    queries, caches = rng.standard_normal((5, 2, 64), np.float32), rng.standard_normal((2, 1, 2, 700, 16), np.float32)
    settings = {"heads": 4, "offsets": [0], "scale": 0.3, "guarded": 0}
    shared, copied = (
        in_runtime(Node("CacheAttentionFp32", [queries, *angles, *each, np.array([650]), NO_TERM], settings), path)[0]
        for each in (caches, caches.repeat(5, 1))
    )
    assert np.array_equal(shared, copied) and shared.any()

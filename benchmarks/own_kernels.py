"""modelport's kernels on each path that this CPU runs, beside ONNX Runtime's own; and an STFT network beside PyTorch.

python benchmarks/own_kernels.py [--threads N]
"""

import argparse
import functools
import os
import tempfile
from pathlib import Path

import limit
import numpy as np
import onnx
import torch
from rounds import best_ms

import modelport
from modelport.backends.onnx.kernels.choices import int8_on
from modelport.backends.onnx.kernels.fused import pending_layers
from modelport.backends.onnx.kernels.lower import lower, save_lowered
from modelport.backends.onnx.kernels.operators import Arithmetic
from modelport.backends.onnx.kernels.packing import install, pack
from modelport.runtime.engines.onnx.kernels import usable_paths
from modelport.runtime.engines.onnx.runner import open_session
from modelport.runtime.engines.runner import KERNELS, Settings
from modelport.runtime.system.cpu import default_threads, this_cpu

SHAPES = (
    (1, 768, 3072),
    (26, 384, 1536),
    (26, 3072, 768),
    (197, 768, 768),
    (1500, 384, 1536),
)  # Rows, inputs, outputs.


def write_product(path, inputs, outputs):
    graph = f"product (float[n,{inputs}] x) => (float[n,{outputs}] y) {{ y = MatMul(x, w) }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}')
    weight = np.random.default_rng(0).standard_normal((inputs, outputs), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, path)


def sessions_for(plain, threads):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(
        plain, stock := plain.with_name("stock.onnx"), per_channel=True, reduce_range=this_cpu().saturates_int8
    )
    sessions = {"ORT fp32": open_session(plain, Settings(threads)), "ORT int8": open_session(stock, Settings(threads))}
    for path in usable_paths()[:-1] or usable_paths():
        os.environ["MODELPORT_KERNELS"] = path
        for arithmetic in (Arithmetic.FP32, *[Arithmetic.BF16] * ("bf16" in path), Arithmetic.INT16, int8_on(path)):
            model = lower(plain)
            for node, layer in pending_layers(model.graph):
                install(node, layer, pack(layer, arithmetic))
            save_lowered(model, file := plain.with_name(f"{path}-{arithmetic.value}.onnx"), None)
            sessions[f"{path} {arithmetic.precision}"] = open_session(file, Settings(threads, options={KERNELS: True}))
    del os.environ["MODELPORT_KERNELS"]
    return sessions


def time_products(folder, threads):
    print(f"G multiply-adds a second on {this_cpu()}, whose int8 limit is {limit.int8_rate(threads) / 1e9:.0f}:\n")
    for rows, inputs, outputs in SHAPES:
        write_product(folder / "plain.onnx", inputs, outputs)
        feeds = {"x": np.random.default_rng(1).standard_normal((rows, inputs), np.float32)}
        calls = {
            name: lambda s=s, feeds=feeds: s.run(None, feeds)
            for name, s in sessions_for(folder / "plain.onnx", threads).items()
        }
        rates = {name: rows * inputs * outputs / ms / 1e6 for name, ms in best_ms(calls, 7, 0.04).items()}
        if (rows, inputs, outputs) == SHAPES[0]:
            print(f"| rows × inputs × outputs | {' | '.join(rates)} |\n{'|---' * (1 + len(rates))}|")
        print(f"| {rows} × {inputs} × {outputs} | {' | '.join(f'{rate:.0f}' for rate in rates.values())} |", flush=True)


class Denoiser(torch.nn.Module):
    """A centred STFT, and a light network that gives a gain for each bin."""

    def __init__(self, length):
        super().__init__()
        self.length, bins = length, length // 2 + 1
        self.register_buffer("window", torch.hann_window(length))
        self.gains = torch.nn.Sequential(torch.nn.Linear(bins, 32), torch.nn.ReLU(), torch.nn.Linear(32, bins))

    def forward(self, audio):
        spectrum = torch.stft(audio, self.length, self.length // 4, window=self.window, return_complex=True)
        return self.gains(torch.log1p(spectrum.abs()).transpose(1, 2)).sigmoid()


def time_transforms(folder, threads):
    torch.set_num_threads(threads)
    print("\n| STFT length | artifact | speed over eager, on 4 s of audio |\n|---|---|---|")
    for length in (500, 510, 512):
        torch.manual_seed(0)
        model, clips = Denoiser(length).eval(), [{"audio": torch.randn(1, size) / 10} for size in (64000, 64000, 48000)]
        report = modelport.optimize(model, clips, folder / str(length), to="onnx", precision="fp32", threads=threads)
        loaded, audio = modelport.load(folder / str(length)), clips[0]["audio"]
        eager = torch.inference_mode()(lambda model=model, audio=audio: model(audio))
        times = best_ms({"eager": eager, "ours": functools.partial(loaded, audio.numpy())}, 9, 0.1)
        print(f"| {length} | {report.chosen} | {times['eager'] / times['ours']:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--only", choices=["products", "transforms"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        for name, measure in (("products", time_products), ("transforms", time_transforms)):
            if arguments.only in (None, name):
                measure(Path(work), arguments.threads)

"""The recipe on WeNet's own code, with seeded random weights. CONTRIBUTING.md has the environment."""

import argparse
import json
from pathlib import Path

import pytest
import torch

from tests.driving import command, seeded_weights

wenet = pytest.importorskip("wenet")
yaml = pytest.importorskip("yaml")
CONFIGS = Path(wenet.__file__).parents[1] / "examples/aishell/s0/conf"
GETTERS = ("subsampling_rate", "right_context", "sos_symbol", "eos_symbol", "is_bidirectional_decoder")


@pytest.fixture(scope="module", params=["small", "large"])
def trained(request, tmp_path_factory):
    """The small one has other cache shapes than upstream's script assumes, and a one-way decoder."""
    folder, small = tmp_path_factory.mktemp(request.param), request.param == "small"
    settings = yaml.safe_load((CONFIGS / f"train_{'unified' if small else 'u2++'}_conformer.yaml").read_text())
    if small:
        settings["encoder_conf"].update(output_size=96, attention_heads=2, linear_units=256, num_blocks=3)
        settings["decoder_conf"].update(attention_heads=2, linear_units=256, num_blocks=2)
    (folder / "given.yaml").write_text(yaml.safe_dump(settings))
    seeded_weights("wenet", folder, "--config", folder / "given.yaml", "--tokens", 300 if small else 4233)
    return folder


@torch.no_grad()
def decode(model):
    """As the C++ decoder does: chunk by chunk from caches of no shape, and then a second pass over hypotheses."""
    features = torch.randn(1, 1000, 80, generator=torch.Generator().manual_seed(5))
    attention, convolution, encoded = torch.zeros(0, 0, 0, 0), torch.zeros(0, 0, 0, 0), []
    for start in range(0, features.size(1) - 6, 64):
        chunk, attention, convolution = model.forward_encoder_chunk(
            features[:, start : start + 67], start // 4, 48, attention, convolution
        )
        encoded.append(chunk)
    whole, sos, eos = torch.cat(encoded, 1), model.sos_symbol(), model.eos_symbol()
    hypotheses, lengths = torch.tensor([[sos, 5, 9, 7], [sos, 8, eos, eos]]), torch.tensor([4, 2])
    return whole, model.ctc_activation(whole), *model.forward_attention_decoder(hypotheses, lengths, whole, 0.3)


@pytest.mark.parametrize("precisions", [("fp32", "int8"), ("bf16",)], ids="-".join)
def test_all_eight_methods_survive_in_plain_torchscript(trained, precisions):
    from wenet.utils.init_model import init_model

    files = [trained / f"{each}.zip" for each in precisions]
    flags = ["--config", trained / "train.yaml", "--checkpoint", trained / "final.pt", "--dtype", precisions[0]]
    flags += [word for pair in zip(("--output-file", "--output_quant_file"), files, strict=False) for word in pair]
    done = command("recipe", "wenet", *flags, "--json")
    statuses = [each["status"] for each in json.loads(done.stdout)["files"]]
    assert statuses == ["verified" if each == "fp32" else "unjudged" for each in precisions]
    settings = yaml.safe_load((trained / "train.yaml").read_text())
    source = init_model(argparse.Namespace(checkpoint=str(trained / "final.pt")), settings)[0].eval()
    expected = decode(source)
    for precision, file in zip(precisions, files, strict=True):
        saved = torch.jit.load(file)
        assert not list(saved.parameters()), "it is frozen"
        for name in GETTERS:
            assert repr(getattr(saved, name)()) == repr(getattr(source, name)())
        for got, wanted in zip(decode(saved), expected, strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, torch.float32)
            assert (got - wanted).norm() <= wanted.norm() * (1e-5 if precision == "fp32" else 0.1)

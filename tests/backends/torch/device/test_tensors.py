"""A loaded model that is called with tensors on a GPU answers with tensors there, whatever its artifact."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import modelport
from tests.backends.torch.device.models import DEVICE, Making, needs_gpu
from tests.driving import export


class AsIfOnGpu(torch.Tensor):
    is_cuda = True


def there(tensor):
    return tensor.to(DEVICE, copy=True) if DEVICE == "cuda" else tensor.clone().as_subclass(AsIfOnGpu)


def assert_there(got, wanted):
    assert isinstance(got, torch.Tensor) and got.device.type == DEVICE
    np.testing.assert_allclose(got.cpu().numpy(), wanted.detach().numpy(), atol=1e-5)


def loaded(model, samples, folder, to, options=None, **more):
    """A program gets graphs, so that its runner is a device's even on the CPU."""
    export(model.eval(), samples, folder / "out", to=to, device=DEVICE if to == "pt2" else "cpu", **more)
    manifest = json.loads((folder / "out/manifest.json").read_text())
    manifest["artifacts"][0]["options"] |= {"graphs": to == "pt2", **(options or {})}
    (folder / "out/manifest.json").write_text(json.dumps(manifest))
    return modelport.load(folder / "out")


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, total):
        return {"total_out": total + self.layer(x)}


@pytest.mark.parametrize("to", ["pt2", "onnx"])
def test_a_stream_keeps_its_state_there(to, tmp_path):
    source, total = Summing(), torch.zeros(1, 4)
    samples = [{"x": torch.randn(1, 4), "total": total} for _ in range(3)]
    stream = loaded(source, samples, tmp_path, to, state={"total_out": "total"}).stream()
    for x in torch.randn(3, 1, 4):
        total, answer = source(x, total)["total_out"], stream(there(x))["total_out"]
        assert_there(answer, total)
        answer.zero_()


def test_values_beyond_the_domain_and_wrong_tensors_are_refused(tmp_path):
    source, x = Making(), torch.randn(3, 4).clamp(-2, 2)
    model = loaded(source, [x, x[:2]], tmp_path, "pt2", {"domains": {"forward": {"peaks": {"x": 5.0}}}})
    assert_there(model(there(x))["output_0"], source(x))
    assert isinstance(model(x)["output_0"], np.ndarray)
    for wrong, said in [(x - 9, "only up to"), (x / 0 * 0, "nan"), (x.T, "fixed at 4"), (x.bfloat16(), "dtype")]:
        with pytest.raises(modelport.InputError, match=said):
            model(there(wrong))


class Writing(nn.Module):
    def forward(self, x):
        return x.add_(1) * 2


def test_an_input_is_written_where_the_source_writes_it(tmp_path):
    x = torch.randn(3, 4)
    given = there(x)
    assert_there(loaded(Writing(), [x, x[:2]], tmp_path, "pt2")(given)["output_0"], 2 * (x + 1))
    assert_there(given, x + 1)


class OnlyOnGpu(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.layer = nn.Embedding(20, 8), nn.Conv1d(8, 8, 1)

    def forward(self, ids):
        return self.layer(self.words(ids).transpose(1, 2)) + torch.ones(1).cuda()


@needs_gpu
def test_a_source_stays_on_its_gpu_and_its_exports_run_on_either_device(tmp_path):
    source, ids = OnlyOnGpu().cuda().eval(), torch.randint(20, (3, 5), device="cuda")
    report = export(source, [ids, ids[:2, :4]], tmp_path / "out", to="pt2,ts-trace")
    assert report.source.device == "cuda" and report.chosen == "pt2-fp32-cuda"
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        wanted = source(ids).cpu()
    assert_there(modelport.load(tmp_path / "out", "ts-trace")(ids)["output_0"], wanted)
    trace = torch.jit.load(tmp_path / "out/ts-trace-fp32-cuda/forward.pt", map_location="cpu")
    program = torch.export.load(tmp_path / "out/pt2-fp32-cuda/forward.pt2").module()
    for each in (trace, program):
        torch.testing.assert_close(each(ids.cpu()), wanted)

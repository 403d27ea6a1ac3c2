"""The bundle is called as its user will call it, before it is handed over."""

import dataclasses

import pytest
import torch

import modelport
from modelport.build.publish import bundle
from tests.driving import export, randn

PIXELS = {"name": "classify", "labels": ["dark", "bright"], "picture": {"size": (8, 8)}}


def with_manifest(monkeypatch, change):
    write = bundle.write_manifest
    monkeypatch.setattr(bundle, "write_manifest", lambda folder, manifest: write(folder, change(manifest)))


class Two(torch.nn.Module):
    def forward(self, x):
        return x + 1, x - 1


def test_a_manifest_that_mixes_up_the_outputs_is_not_written(tmp_path, monkeypatch):
    def swapped(manifest):
        (entry,) = manifest.entries.values()
        signature = dataclasses.replace(entry.signature, outputs=entry.signature.outputs[::-1])
        return dataclasses.replace(manifest, entries={"forward": dataclasses.replace(entry, signature=signature)})

    with_manifest(monkeypatch, swapped)
    with pytest.raises(modelport.VerificationError, match=r"not as modelport\.load runs it"):
        export(Two(), randn((1, 4), (2, 4)), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda task: dataclasses.replace(task, labels=task.labels[::-1]),
        lambda task: dataclasses.replace(task, picture=dataclasses.replace(task.picture, channels="BGR")),
    ],
    ids=["labels", "preprocessing"],
)
def test_a_bundle_that_predicts_otherwise_is_not_written(change, tmp_path, monkeypatch):
    with_manifest(monkeypatch, lambda manifest: dataclasses.replace(manifest, task=change(manifest.task)))
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2)).eval()
    with pytest.raises(modelport.VerificationError, match="predict"):
        export(model, list(torch.rand(3, 1, 3, 8, 8)), tmp_path / "out", task=PIXELS)

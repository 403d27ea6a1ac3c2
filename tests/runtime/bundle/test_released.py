"""A bundle that the first release wrote, kept byte for byte."""

from pathlib import Path

import numpy as np
import pytest

import modelport
from tests.driving import command

BUNDLE = Path(__file__).with_name("format-1.tar.gz")


@pytest.mark.parametrize("artifact", [None, "openvino", "ts-trace", "pt2"])
def test_each_artifact_of_format_1_gives_its_answers(artifact):
    outputs = modelport.load(BUNDLE, artifact)(input=np.float32([[1, 1, 1], [0, -1, 2]]))
    assert outputs["output_0"].tolist() == [[6.5, 0], [4.5, 2]]


def test_format_1_verifies_whole():
    assert command("verify", BUNDLE).stdout.count("reproduces its golden vectors") == 4

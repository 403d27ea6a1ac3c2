"""An index outside its table is caught before any kernel reads it, in an artifact and in the source."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from modelport.backends.torch.source.devices import CheckedIndices
from tests.backends.torch.device.models import DEVICE, assert_answers, noise, opened, program

USES = {
    "embedding": lambda x, i: functional.embedding(i, x),
    "embedding_bag": lambda x, i: functional.embedding_bag(i[None], x),
    "index_select": lambda x, i: x.index_select(-1, i),
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter": lambda x, i: x.scatter(0, i[:, None], 1.0),
    "scatter_add_": lambda x, i: x.clone().scatter_add_(1, i[None], x),
    "index_add": lambda x, i: x.index_add(0, i, x[:3]),
    "index_fill": lambda x, i: x.index_fill(1, i, 0.0),
    "rows": lambda x, i: x[i],
    "columns": lambda x, i: x[:, i],
    "both": lambda x, i: x[i, i + 1],
    "index_put": lambda x, i: x.index_put((i,), x.new_zeros(())),
    "take": lambda x, i: x.take(3 * i),
    "one_hot": lambda x, i: functional.one_hot(i, 5).float() @ x,
    "from floats": lambda x, i: x[(i * 1.5).long()],
}


class Using(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use = use

    def forward(self, x, i):
        return self.use(x, i)


@pytest.mark.parametrize("name", USES)
def test_just_the_indices_that_the_cpu_refuses_are_refused(name, tmp_path):
    model, table, refused = Using(USES[name]), noise(5, 7), 0
    run = opened(program(model, table | {"i": np.arange(3)}, {}, tmp_path), graphs=True)
    for last in range(-14, 15):
        inputs = table | {"i": np.array([1, 2, last])}
        on_device = [torch.tensor(each, device=DEVICE) for each in inputs.values()]
        try:
            model(*map(torch.tensor, inputs.values()))
        except (IndexError, RuntimeError):
            refused += 1
            with pytest.raises(IndexError, match="outside its table"):
                run(inputs)
            with pytest.raises((IndexError, RuntimeError), match=r"outside its table|Class values"), CheckedIndices():
                model(*on_device)
        else:
            assert_answers(run(inputs), model, inputs)
            with CheckedIndices():
                assert_answers([model(*on_device).cpu().numpy()], model, inputs)
    assert 0 < refused < 29

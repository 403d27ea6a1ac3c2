"""An index outside its table is caught before any kernel reads it, in an artifact and in the source."""

import numpy as np
import pytest
import torch
from functorch.experimental import control_flow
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


def without_gradients(x, i):
    with torch.no_grad():
        rows = x[i]
    return rows + 1


def in_a_loop(goes_on, step):
    return lambda x, i: torch.while_loop(
        lambda n, total: (n < 3) & goes_on(x, i, n),
        lambda n, total: (n + 1, total + step(x, i, n)),
        (i[0] * 0, x[0] * 0),
    )[1]


def in_a_branch(x, i):
    return torch.cond(i[0] > 0, lambda: x[i].sum(0), lambda: x[i * 100].sum(0))


NESTED = {
    "without gradients": without_gradients,
    "branch": in_a_branch,
    "map": lambda x, i: control_flow.map(lambda each, table: table[each[None]], i, x),
    "body": in_a_loop(lambda x, i, n: n < 5, lambda x, i, n: x[i - n].sum(0)),
    "condition": in_a_loop(lambda x, i, n: x[i - 1 + n % 2].abs().sum() > 0, lambda x, i, n: x[1]),
    "branch in a body": in_a_loop(lambda x, i, n: n < 5, lambda x, i, n: in_a_branch(x, i)),
}


@pytest.mark.parametrize("name", NESTED)
def test_an_index_in_a_branch_or_a_loop_is_refused_only_if_it_is_read(name, tmp_path):
    model, table = Using(NESTED[name]), noise(5, 7)
    with torch.enable_grad():
        path = program(model, table | {"i": np.array([1, 2, 3])}, {}, tmp_path)
    run, good = opened(path, graphs=True), table | {"i": np.array([2, 1, 4])}
    with pytest.raises(IndexError, match="outside its table"):
        run(table | {"i": np.array([1, 2, 5])})
    assert_answers(run(good), model, good)

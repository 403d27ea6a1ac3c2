"""Recurrent layers over packed sequences."""

from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.backends.torch.faults.kinds.fault import fault, ragged, tokens


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(8, 5, 2, batch_first=True)

    def forward(self, x, lengths):
        self.rnn.flatten_parameters()
        return self.rnn(pack_padded_sequence(x, lengths.cpu(), True, False))[1][1][-1]


@fault(samples=ragged((7, 4), (10,), (2, 6, 5)), checks=ragged((1,), (3, 21, 1, 12), (9, 9)))
class GruTagger(nn.Module):
    """A bidirectional GRU is unpacked to its full length."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(8, 5, batch_first=True, bidirectional=True)
        self.head = nn.Linear(10, 3)

    def forward(self, x, lengths):
        y, _ = self.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return self.head(pad_packed_sequence(y, batch_first=True, total_length=x.size(1))[0])


@fault(samples=ragged((7, 4), (10,), (2, 6, 5)), checks=ragged((1,), (3, 21, 1, 12), (9, 9)))
class TimeFirstElman(nn.Module):
    """A plain RNN with time on the first axis."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(8, 5)

    def forward(self, x, lengths):
        return self.rnn(pack_padded_sequence(x.transpose(0, 1), lengths, enforce_sorted=False))[1][0]


@fault(samples=ragged((7, 4), (10,), (2, 6, 5)), checks=ragged((1,), (3, 21, 1, 12), (9, 9)))
class SortedByHand(nn.Module):
    """The batch is sorted and unsorted by hand."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(8, 5, batch_first=True)

    def forward(self, x, lengths):
        lengths, order = lengths.sort(descending=True)
        y, _ = self.rnn(pack_padded_sequence(x[order], lengths, batch_first=True))
        return pad_packed_sequence(y, batch_first=True)[0][order.argsort()]


@fault(samples=ragged((7, 4), (10,), (2, 6, 5)), checks=ragged((1,), (3, 21, 1, 12), (9, 9)))
class StackedEncoder(nn.Module):
    """A submodule returns the last cell state of two layers."""

    def __init__(self):
        super().__init__()
        self.encoder = Encoder()
        self.head = nn.Linear(5, 2)

    def forward(self, x, lengths):
        return self.head(self.encoder(x, lengths))


@fault(samples=tokens((7,), (12, 9), (5,)), checks=tokens((1,), (26, 3, 14), (6, 6)))
class ListedLengths(nn.Module):
    """Lengths are counted from tokens and passed as a Python list."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(40, 8)
        self.rnn = nn.GRU(8, 5, batch_first=True)

    def forward(self, ids):
        x, lengths = self.embed(ids), ids.ne(0).sum(1).tolist()
        return self.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[1][-1]

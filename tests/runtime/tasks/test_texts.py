"""Long pairs are cut as the tokenizer itself cuts them."""

import itertools

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from modelport import InputError
from modelport.runtime.tasks.record import TextPreprocessing
from modelport.runtime.tasks.texts import TextReader

WORDS = [f"word{number}" for number in range(50)]
PROCESSORS = {
    "none": None,
    "bert": processors.BertProcessing(("word0", 0), ("word1", 1)),
    "roberta": processors.RobertaProcessing(("word0", 0), ("word1", 1)),
    "template": processors.TemplateProcessing("$A word0", "$A:1 word0 $B:2 word0", [("word0", 0)]),
}


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("cuts", ["longest_first", "only_first"])
@pytest.mark.parametrize(("limit", "side"), [(16, "right"), (17, "right"), (17, "left")])
def test_a_pair_gets_the_tokenizers_own_tokens(tmp_path, processor, cuts, limit, side):
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "word2"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if PROCESSORS[processor]:
        tokenizer.post_processor = PROCESSORS[processor]
    tokenizer.save(str(file := tmp_path / "tokenizer.json"))
    tokenizer.enable_truncation(limit, strategy=cuts, direction=side)
    reader = TextReader(TextPreprocessing(limit, cuts_start=side == "left"), file, "ids")
    random = np.random.default_rng(0)
    lengths = [0, 1, 5, 9, *range(12, 23), 40, 41, 90]
    for sizes in itertools.product(lengths, lengths[1:]):
        pair = tuple(" ".join(random.choice(WORDS, size)) for size in sizes)
        try:
            wanted = tokenizer.encode(*pair)
        except Exception:
            with pytest.raises(InputError, match="Shorten it"):
                reader.read([pair], cuts)
            continue
        for row in reader.read([pair, pair], cuts):
            got = row.inputs["ids"].tolist(), row.inputs["token_type_ids"].tolist(), bool(row.note)
            assert got == (wanted.ids, wanted.type_ids, bool(wanted.overflowing)), sizes

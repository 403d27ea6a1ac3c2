import pytest
import transformers

import modelport
from tests.runtime.tasks.tiny_models import TEXTS, bert


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """A sentence-transformers model, and its bundle."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    folder = tmp_path_factory.mktemp("embedder")
    first = modules.Transformer(str(bert(folder / "bert", transformers.BertModel)), max_seq_length=32)
    model = SentenceTransformer(modules=[first, modules.Pooling(16), modules.Normalize()])
    model.save(str(folder / "tiny"))
    (folder / "texts.txt").write_text("\n".join(TEXTS))
    modelport.export(folder / "tiny", folder / "texts.txt", folder / "out", budget=1)
    return model, folder / "out"

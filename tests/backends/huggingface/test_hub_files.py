"""Models that bring their own code, and models whose files are only partly in the Hub's cache."""

import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import transformers
from huggingface_hub import constants
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from modelport import InputError
from modelport.build.core.request import SourceRef
from modelport.build.sources.live import Live
from modelport.build.sources.open import open_source
from tests.backends.huggingface.families import save_chat_model
from tests.runtime.tasks.tiny_models import TEXTS, Settled, bert

COMMIT = "a" * 40


def opened(location, **options):
    return open_source(SourceRef(str(location), **options), Live(), 1, False)


def with_own_code(folder, file):
    settings = json.loads((folder / file).read_text())
    own = {"AutoModel": "own.Model"} if file == "config.json" else {"AutoTokenizer": [None, "own.Tokenizer"]}
    (folder / file).write_text(json.dumps(settings | {"auto_map": own}))
    return folder


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
def test_a_models_own_code_is_not_dropped_unless_that_is_asked_for(tmp_path, file):
    folder = with_own_code(bert(tmp_path / "model", transformers.BertForSequenceClassification), file)
    with pytest.raises(InputError, match=f'code of its own \\("auto_map" in {file}.*write transformers:'):
        opened(folder)
    assert opened(f"transformers:{folder}").task.record.name == "classify"


def test_the_code_of_an_adapters_base_or_of_a_named_tokenizer_counts_too(tmp_path):
    import peft

    base = bert(tmp_path / "base", transformers.BertModel)
    peft.get_peft_model(transformers.BertModel.from_pretrained(base), peft.LoraConfig()).save_pretrained(tmp_path / "a")
    other = with_own_code(shutil.copytree(base, tmp_path / "other"), "tokenizer_config.json")
    with pytest.raises(InputError, match="other brings code of its own"):
        opened(base, tokenizer=str(other))
    with_own_code(base, "config.json")
    with pytest.raises(InputError, match="base brings code of its own"):
        opened(tmp_path / "a")


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The folder of org/name in a cache, with the Hub out of reach."""
    (refs := tmp_path / "hub/models--org--name/refs").mkdir(parents=True)
    (refs / "main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return refs.parent / "snapshots" / COMMIT


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    first = modules.Transformer(str(bert(folder / "bert", transformers.BertModel)))
    model = SentenceTransformer(modules=[first, modules.Pooling(16, "cls"), modules.Normalize()])
    model.save(str(folder / "whole"), create_model_card=False)
    return model, folder / "whole"


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("org/name", "modules.json"),
        ("org/name@main", "modules.json"),
        ("org/name", "1_Pooling/config.json"),
        ("org/name", "config_sentence_transformers.json"),
        ("org/name", "sentence_bert_config.json"),
    ],
)
def test_offline_a_file_that_is_not_cached_is_not_taken_for_absent(snapshot, embedder, name, file):
    shutil.copytree(embedder[1], snapshot)
    (snapshot / file).unlink()
    with pytest.raises(InputError, match=f"Cannot tell whether org/name has the file {file}"):
        opened(f"hf:{name}")


def test_offline_a_generation_config_must_be_known(snapshot):
    save_chat_model(snapshot)
    assert opened("hf:org/name").task.record.name == "generate"
    (snapshot / "generation_config.json").unlink()
    with pytest.raises(InputError, match=r"has the file generation_config\.json"):
        opened("hf:org/name")


def test_offline_a_file_that_is_known_to_be_absent_is_no_obstacle(snapshot):
    bert(snapshot, transformers.BertModel)
    (absent := snapshot.parents[1] / ".no_exist" / COMMIT).mkdir(parents=True)
    (absent / "modules.json").touch()
    assert opened("hf:org/name").task.record.name == "embed"


def test_offline_a_whole_embedder_gives_its_vectors(snapshot, embedder, tmp_path):
    shutil.copytree(embedder[1], snapshot)
    ours = Settled("hf:org/name", tmp_path / "work")
    np.testing.assert_allclose(ours(TEXTS), embedder[0].encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize(("status", "said"), [(404, "None"), (403, "Cannot tell whether")])
def test_a_mirrors_plain_404_says_that_a_file_is_absent(status, said, tmp_path):
    class Mirror(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(status)

    code = "from modelport.build.encoders.hub_files import find_file; print(find_file('org/name', 'modules.json'))"
    with http.server.HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | hub)
        server.shutdown()
    assert said in (done.stdout or done.stderr)

"""GTE under the config and the names of Alibaba's own code, against transformers' port of it."""

import json

import pytest
from transformers import AutoModelForSequenceClassification

from tests.checkpoint.folders import write_sentence_files
from tests.families import rope
from tests.models.pooling.test_tiny_models import ENCODER, assert_close, embed, logits, states, unit
from tests.servers import Server
from tests.tiny import BOS, make_checkpoint
from tests.weights.checkpoints import read, write

pytest.importorskip("transformers.models.gte")

TEXTS = ["a", "long " * 30]


@pytest.mark.parametrize("embeds", [True, False], ids=["embedder", "classifier"])
def test_as_published(embeds, tmp_path):
    # NTK scaling by 8 multiplies theta by 8, and divides frequencies by 8 ** (2 / head_dim).
    settings = ENCODER | rope("linear", factor=8 ** (2 / 16)) | {"num_labels": 1}
    model = make_checkpoint(tmp_path, "gte", AutoModelForSequenceClassification, **settings)
    tensors = {key.replace("gte.", "new."): x for key, x in read(tmp_path).items()}
    assert "new.encoder.layer.0.mlp.up_gate_proj.weight" in tensors
    write(tmp_path, tensors)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"model_type": "new", "position_embedding_type": "rope", "pack_qkv": True}
    config |= {"rope_theta": 500 / 8, "rope_scaling": {"type": "ntk", "factor": 8.0}}
    config["architectures"] = ["NewForSequenceClassification"]
    if embeds:
        config["architectures"] = ["NewModel", "NewForTokenClassification"]
        write_sentence_files(tmp_path, {"pooling_mode_cls_token": True})
    (tmp_path / "config.json").write_text(json.dumps(config))

    prompts = [[BOS, *text.encode()] for text in TEXTS]
    with Server(tmp_path, "--dtype", "float32", "-tp", 1 + embeds) as server:
        server.ready()
        if embeds:
            expected = [unit(states(model.base_model, ids)[0]) for ids in prompts]
            assert_close(embed(server, TEXTS), expected)
        else:
            _, reply = server.call("/classify", {"input": TEXTS})
            expected = [logits(model, ids).sigmoid() for ids in prompts]
            assert_close([each["probs"] for each in reply["data"]], expected)

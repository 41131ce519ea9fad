"""Opens and alters checkpoints on disk."""

import json

from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.loader.find import find_checkpoint, find_weights


def load(model, progress=None, **settings):
    config, progress = Config(model=str(model), **settings), progress or Progress()
    checkpoint = find_checkpoint(config, progress)
    return checkpoint, find_weights(config, checkpoint, progress)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_sentence_files(folder, pooling, after=("Normalize",), **backbone):
    """What sentence-transformers adds to a checkpoint. A `pooling` of None is a cross-encoder."""
    kinds = ["Transformer", *([] if pooling is None else ["Pooling"]), *after]
    modules = [
        {"path": f"{place}_{kind}" if place else "", "type": f"sentence_transformers.models.{kind}"}
        for place, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text(json.dumps(backbone))
    (folder / "config_sentence_transformers.json").write_text("{}")
    if pooling is not None:
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))

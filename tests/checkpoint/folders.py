"""Opens and alters checkpoints on disk."""

import json

from aioinfer.checkpoint.load import find_checkpoint, find_weights
from aioinfer.config import Config
from aioinfer.progress import Progress


def load(model, progress=None, **settings):
    config, progress = Config(model=str(model), **settings), progress or Progress()
    checkpoint = find_checkpoint(config, progress)
    return checkpoint, find_weights(config, checkpoint, progress)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))

"""Writes stored/ with a release's own code: python -m tests.released.record ITS_CHECKOUT

Run it for a new release only, and never to make a test pass. If the new release stores files in
another form, first copy the old ones into stored_earlier/. The files now are from 88d5c61.
"""

import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from tests import servers
from tests.checkpoint.mock_hub import MockHub
from tests.models.lora.making import make_adapter
from tests.released import observing
from tests.released.observing import CALLS, FOLDER_MARK, KEYED_CALLS, STORED
from tests.tiny import make_checkpoint


def main(checkout):
    servers.ROOT = checkout
    sys.path.insert(0, str(checkout))
    os.environ["PYTHONPATH"] = str(checkout)
    shutil.rmtree(STORED, ignore_errors=True)
    STORED.mkdir()
    with observing.serve(STORED, _publish_model()) as server:
        adapter = {"lora_name": "sql", "lora_path": "adapter"}
        assert server.ready().open("/v1/load_lora_adapter", adapter).status == 200
        _save("replies", observing.replies(server, CALLS))
        _save("metrics", observing.metrics(server))
        document = server.call("/openapi.json")[1]
        _save("routes", document["paths"])
        _save("schemas", document["components"]["schemas"])
    with observing.serve_with_keys(STORED) as server:
        _save("keyed_replies", observing.replies(server.ready(), KEYED_CALLS))
    _save("commands", _documented_commands(checkout))
    _save("flags", observing.flags())
    _save("vllm_flags", _vllm_flags())
    _save("library", observing.library())
    _run_batch()
    state = STORED / "lora.json"
    state.write_text(state.read_text().replace(str(STORED.resolve()), FOLDER_MARK))
    shutil.rmtree(STORED / "hub/.locks")
    (STORED / "hub/CACHEDIR.TAG").unlink(missing_ok=True)  # or backups would leave the folder out


def _publish_model():
    """The model has no generation_config.json, which offline only the cache's listing tells."""
    hub = MockHub()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        model = make_checkpoint(folder, num_key_value_heads=1, **sizes)
        model.name_or_path = ""
        make_adapter(model, STORED / "adapter", r=2)
        (STORED / "adapter/README.md").unlink(missing_ok=True)
        (folder / "generation_config.json").unlink()
        hub.publish(folder)
    return hub


def _vllm_flags():
    """The accepted flags that --help leaves out, each with whether it takes a value."""
    from aioinfer.cli import vllm_flags
    from aioinfer.cli.options import Vocabulary

    known = Vocabulary({})
    names = {flag.name for flag in vllm_flags.foreign_flags() if flag.verdict != "refused"}
    names |= {*vllm_flags.ALIASES}
    spelled = {f"--{name}": name for name in sorted(names)}
    spelled |= {f"-{short}": name for short, name in vllm_flags.SHORTS.items()}
    return {flag: known.arity(name) != "switch" for flag, name in spelled.items()}


def _documented_commands(checkout):
    """From each `aioinfer` command that the release's docs show to its arguments."""
    pages = [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]
    text = "\n".join(page.read_text() for page in pages).replace("\\\n", " ")
    commands = re.findall(r"(?m)^[ \w=,./]*\baioinfer ((?:serve|doctor|batch) [^>\n]*)", text)
    return {command.strip(): shlex.split(command, comments=True) for command in commands}


def _run_batch():
    requests = [
        json.dumps({"custom_id": name, "method": "POST", "url": path, "body": body})
        for name, (path, body, *_) in CALLS.items()
        if name in ("seeded", "chat", "embedding")
    ]
    (STORED / "requests.jsonl").write_text("\n".join([*requests, "not a request\n"]))
    assert observing.run_batch(STORED).returncode == os.EX_DATAERR


def _save(name, entries):
    """One entry a line."""
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    text = f"{{\n{lines}\n}}\n".replace(str(STORED.resolve()), FOLDER_MARK)
    (STORED / f"{name}.json").write_text(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

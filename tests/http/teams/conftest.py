import hashlib
import itertools

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.models.lora.making import make_adapter
from tests.servers import Server, wait_for
from tests.tiny import make_checkpoint

TEXT = "/v1/completions"
ENDLESS = {"prompt": "a", "n": 64, "max_tokens": 30_000, "ignore_eos": True, "stream": True}
"""Two million tokens, which no test outlasts."""


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def sha256(secret):
    return hashlib.sha256(secret.encode()).hexdigest()


ADMIN = bearer("root")


class TeamServer(Server):
    """A server with a keys file, in which each test makes keys of its own."""

    def __init__(self, folder, keys_file, *flags):
        self.folder = folder
        self.keys_file = keys_file
        self.keys = {"ops": {"sha256": sha256("root"), "admin": True}}
        self._numbers = itertools.count()
        self._write()
        super().__init__(folder, "--keys-file", keys_file, "--served-model-name", "tiny", *flags)

    def _write(self):
        entries = [{"name": name} | entry for name, entry in self.keys.items()]
        draft = self.keys_file.with_suffix(".new")
        draft.write_text(yaml.safe_dump({"keys": entries}))
        draft.replace(self.keys_file)

    def save_keys(self):
        """Write `keys`, and wait until the server has read them."""
        before = self.log.count("Read the keys in")
        self._write()
        wait_for(lambda: self.log.count("Read the keys in") > before)

    def new_keys(self, **entries):
        """Add keys by name, and return each one's headers."""
        secrets = {name: f"sk-secret-{next(self._numbers)}" for name in entries}
        self.keys |= {name: {"key": secrets[name]} | entry for name, entry in entries.items()}
        self.save_keys()
        return [bearer(secret) for secret in secrets.values()]

    def samples(self, headers=ADMIN):
        with self.open("/metrics", None, headers) as response:
            families = text_string_to_metric_families(response.read().decode())
        return [sample for family in families for sample in family.samples]

    def total(self, name, headers=ADMIN, **labels):
        samples = (each for each in self.samples(headers) if each.name == name)
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def line_of(self, response):
        return self.await_log(f".*request_id={response.headers['X-Request-Id']}.*")[0]


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams")
    make_adapter(make_checkpoint(folder, max_position_embeddings=32768), folder / "adapter")
    return folder


@pytest.fixture(scope="package")
def teams(folder):
    flags = f"""alias --max-num-seqs 2 --max-queued-requests 62 --enable-per-request-metrics
        --lora-modules acme-1={folder / "adapter"} --max-loras 2 --dtype float32
        --server-dev-mode"""
    with TeamServer(folder, folder / "keys.yaml", *flags.split()) as server:
        yield server.ready()
        assert "Traceback" not in server.log and "sk-secret" not in server.log

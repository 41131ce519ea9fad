"""Reading a keys file, and reading it again, with no server."""

import codecs
import logging

import pytest

from aioinfer.cli.keys_file import KeysFile, parse_keys
from aioinfer.errors import ConfigError
from aioinfer.http.core.keys import KeyEntry, Keyring, TokenBucket
from tests.http.teams.conftest import sha256

SAMPLE = f"""keys:
  - name: search
    key: sk-secret
    weight: 2.5
    max-concurrent-requests: 32
    tokens-per-minute: 200k
    models: [chat, 1.10]
  - name: no
    sha256: {sha256("007")}
    admin: true
"""
ENTRIES = [
    KeyEntry("search", bytes.fromhex(sha256("sk-secret")), 2.5, 32, 200_000, ("chat", "1.10")),
    KeyEntry("no", bytes.fromhex(sha256("007")), admin=True),
]


def opened(path, content=SAMPLE):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    keyring = Keyring()
    return KeysFile(str(path), keyring), keyring


async def settle(keys_file):
    await keys_file.poll()
    await keys_file.poll()


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE,
        SAMPLE.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + SAMPLE.encode(),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("    ", "\xa0" * 4),
        SAMPLE.replace("-per-", "_per_").replace("200k", "200_000").replace("true", "Yes"),
        SAMPLE.replace(sha256("007"), sha256("007").upper() + "  -"),
        SAMPLE.replace(f"sha256: {sha256('007')}", "key: 007"),
        SAMPLE.replace("key: sk-secret", f"sha256: {sha256('sk-secret')}  # issued in May"),
    ],
)
def test_a_file_as_people_save_it(tmp_path, content):
    _, keyring = opened(tmp_path / "keys.yaml", content)
    assert [key.entry for key in keyring] == ENTRIES
    assert keyring.find("007").entry.name == "no"
    assert keyring.find(sha256("007")) is None  # a hash that has leaked is no key


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (SAMPLE, "", "is empty"),
        (SAMPLE, "# sk-secret\n", "is empty"),
        (SAMPLE, "keys:\n", "line 1: .*`keys: \\[\\]`"),
        (SAMPLE, "sk-secret\n", "line 1: expected `keys:`"),
        (SAMPLE, "keys: [sk-secret]\n", "line 1: expected `keys:`"),
        ("    admin", "admin", "line 10: .*Check the indentation"),
        ("weight", "wieght", "line 4: .*Did you mean `weight`"),
        ("key: sk-secret", "sk-secret: key", "line 3: a key has no such field"),
        ("key: sk-secret", "key:", "line 3: `key` is empty"),
        ("sk-secret", "“sk-secret”", "line 3: `key` must be ASCII"),
        ("sk-secret", "!sk-secret x", "line 3: `key` starts with !"),
        ("sk-secret", "*sk-secret", "line 3: this is not valid YAML"),
        ("key: sk-secret", "sha256: sk-secret", "line 3: `sha256` must be the 64"),
        ("key: sk-secret", f"sha256: {sha256('')}", "line 3: .*an empty key"),
        ("key: sk-secret", "key: '007'", "line 8: .*the same key as line 2"),
        ("name: no", "name: search", "line 8: .*the same name as line 2"),
        ("name: no", 'name: "a\\nb"', "line 8: `name` must be"),
        ("  - name: no", "    name: no", "line 8: .*Is a `-` missing"),
        ("    key: sk-secret\n", "", "line 2: an entry needs"),
        ("2.5", "0", "line 4: `weight` must be"),
        ("2.5", "2,5", "line 4: `weight` must be"),
        ("32", "0", "line 5: .*positive whole number"),
        ("200k", "200.000", "line 6: .*ambiguous"),
        ("[chat, 1.10]", "", "line 7: `models` is empty"),
        ("[chat, 1.10]", "chat, embed", "line 7: `models` takes a list"),
        ("true", "sk-secret", "line 10: `admin` must be true or false"),
    ],
)
def test_a_mistake_is_named_by_its_line_and_never_quoted(old, new, message):
    with pytest.raises(ConfigError, match=message) as caught:
        parse_keys(SAMPLE.replace(old, new), "keys.yaml")
    assert "sk-secret" not in str(caught.value)


@pytest.mark.parametrize("content", ["keys: [", "", None, b"\xff\xff\xff\xff\xff"])
async def test_a_bad_edit_keeps_the_last_good_keys_and_says_so_once(tmp_path, caplog, content):
    path = tmp_path / "keys.yaml"
    keys_file, keyring = opened(path)
    path.unlink()
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with caplog.at_level(logging.ERROR, "aioinfer.cli.keys_file"):
        await settle(keys_file)
        await settle(keys_file)
    assert [key.entry for key in keyring] == ENTRIES and keyring.is_stale
    assert caplog.text.count("The last good keys stay in force") == 1
    path.write_text(SAMPLE)
    await settle(keys_file)
    assert not keyring.is_stale


async def test_a_file_that_is_still_being_written_is_not_applied(tmp_path):
    path = tmp_path / "keys.yaml"
    keys_file, keyring = opened(path)
    for end in "    weight", "    models", "  - name: no":
        path.write_text(SAMPLE[: SAMPLE.index(end)])
        await keys_file.poll()
        assert [key.entry for key in keyring] == ENTRIES


async def test_a_link_that_is_moved_is_followed_and_the_last_key_can_go(tmp_path):
    """Kubernetes updates a mounted Secret in this way."""
    link = tmp_path / "keys.yaml"
    link.symlink_to(tmp_path / "first")
    keys_file, keyring = opened(link)
    key = keyring.find("sk-secret")
    (tmp_path / "second").write_text("keys: []")
    link.unlink()
    link.symlink_to(tmp_path / "second")
    await settle(keys_file)
    assert not list(keyring) and key.is_revoked


async def test_an_edit_does_not_refill_a_keys_tokens(tmp_path):
    path = tmp_path / "keys.yaml"
    keys_file, keyring = opened(path)
    keyring.find("sk-secret").bucket.spend(10**9)
    path.write_text(SAMPLE.replace("search", "renamed").replace("200k", "300k"))
    await settle(keys_file)
    bucket = keyring.find("sk-secret").bucket
    assert (bucket.capacity, bucket.remaining) == (300_000, 0)


def test_a_bucket_refills_evenly_and_holds_one_minute():
    now = 0
    bucket = TokenBucket(600, lambda: now)
    assert bucket.seconds_until(10_000) == 0  # or a large prompt could never be sent
    bucket.spend(900)
    assert (bucket.remaining, bucket.seconds_until(100)) == (0, 40)
    now = 45
    assert (bucket.remaining, bucket.seconds_until(100), bucket.seconds_until(10_000)) == (
        150,
        0,
        45,
    )
    now = 10_000
    assert bucket.remaining == 600

"""A model on the Hugging Face Hub, by way of the cache that every Hub client shares."""

import glob
import re
import shutil
import uuid
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import orjson
from huggingface_hub import HfApi, constants, get_hf_file_metadata, hf_hub_url, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.hf_api import ModelInfo, RepoSibling
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from aioinfer.base.progress import Progress
from aioinfer.base.units import gib
from aioinfer.checkpoint.files import CONFIG_FILE, exists, expand
from aioinfer.checkpoint.hub.download import tracked
from aioinfer.checkpoint.hub.errors import explained, token
from aioinfer.checkpoint.quiet import silence
from aioinfer.config.model import ModelConfig
from aioinfer.errors import ConfigError

_TIMEOUT_SECONDS = 8
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def is_hub_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


class HubRepo:
    """A Hub repository at one commit: the one given, else the one cached, else the newest."""

    def __init__(self, config: ModelConfig, progress: Progress, commit: str | None = None) -> None:
        for library in ("huggingface_hub", "httpx", "httpx2"):
            silence(library)
        self._name = config.model
        self._revision = config.revision or "main"
        self._progress = progress
        self._cache = expand(config.download_dir or constants.HF_HUB_CACHE)
        self._root = self._cache / f"models--{self._name.replace('/', '--')}"
        self._blobs = self._root / "blobs"
        self._commit = commit or self._cached_commit()
        self._listing: dict[str, RepoSibling] | None = None

    @property
    def folder(self) -> Path:
        return self._root / "snapshots" / (self._commit or self._revision)

    def has(self, name: str) -> bool:
        return self._commit is not None and exists(self.folder / name)

    def remembered_files(self) -> list[str] | None:
        """Return the listing that `list_files` saved in the cache for this commit, if any."""
        with suppress(OSError, ValueError):
            names: list[str] = orjson.loads(self._listing_file.read_bytes())
            return names
        return None

    def list_files(self) -> Collection[str]:
        return self._list().keys()

    def fetch(self, names: Collection[str]) -> None:
        """Download the files in `names` that are not in the cache."""
        if not (missing := [name for name in names if not self.has(name)]):
            return
        # Listing fails at once if the Hub is out of reach, where a download would keep trying.
        listing = self._list()
        if absent := [name for name in missing if name not in listing]:
            raise ConfigError(f"{self._name} is incomplete on the Hub: {absent[0]} is missing.")
        self._progress.enter("downloading")
        with self._explained(), tracked(self._blobs, self._progress) as bar:
            self._require_room([listing[name] for name in missing])
            snapshot_download(
                self._name,
                revision=self._commit,
                cache_dir=self._cache,
                allow_patterns=[glob.escape(name) for name in missing],
                token=token(),
                tqdm_class=bar,
            )
            # snapshot_download silently uses what is cached if its own listing request fails.
            if left := [name for name in missing if not self.has(name)]:
                raise ValueError(f"it did not deliver {left[0]}")

    @property
    def _listing_file(self) -> Path:
        return self._root / ".aioinfer" / f"{self._commit}.json"

    def _cached_commit(self) -> str | None:
        """Resolve the revision in the cache. A branch counts only if its commit has a snapshot."""
        commit = self._revision
        with suppress(OSError, ValueError):
            pinned = (self._root / "refs" / self._revision).read_text().strip()
            commit = pinned if (self._root / "snapshots" / pinned).is_dir() else commit
        return commit if _COMMIT.fullmatch(commit) else None

    def _explained(self) -> AbstractContextManager[None]:
        return explained(self._name, self._commit or self._revision, self._root)

    def _list(self) -> dict[str, RepoSibling]:
        if self._listing is not None:
            return self._listing
        with self._explained():
            info = self._info(self._commit or self._revision)
            if self._commit is None:
                info = self._as_served(info)
        self._progress.tick()
        self._listing = {file.rfilename: file for file in info.siblings or ()}
        with suppress(OSError):  # a read-only cache may hold all that is needed
            if self._commit is None:
                self._commit = str(info.sha)
                _write(self._root / "refs" / self._revision, self._commit.encode())
            _write(self._listing_file, orjson.dumps(list(self._listing)))
        return self._listing

    def _info(self, revision: str) -> ModelInfo:
        info = HfApi().model_info(
            self._name,
            revision=revision,
            files_metadata=True,
            token=token(),
            timeout=_TIMEOUT_SECONDS,
        )
        if not _COMMIT.fullmatch(info.sha or ""):
            raise ValueError("its answer names no commit")
        return info

    def _as_served(self, info: ModelInfo) -> ModelInfo:
        """Return the listing of the commit that is served, since a mirror may list another."""
        if not (names := [file.rfilename for file in info.siblings or ()]):
            return info
        name = CONFIG_FILE if CONFIG_FILE in names else names[0]
        url = hf_hub_url(self._name, name, revision=self._revision)
        with suppress(HfHubHTTPError):  # the download will report or retry the same error
            commit = get_hf_file_metadata(url, token(), _TIMEOUT_SECONDS).commit_hash
            if commit and commit != info.sha:
                return self._info(commit)
        return info

    def _require_room(self, files: list[RepoSibling]) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        large = [file.lfs for file in files if file.lfs]
        needed = sum(file.size for file in large if not exists(self._blobs / file.sha256))
        if needed > (free := shutil.disk_usage(self._root).free):
            raise ConfigError(
                f"{self._name} needs {gib(needed)} more in {self._cache}, where {gib(free)} are "
                "free. Make room on the disk, or pass --download-dir. `hf cache prune` removes "
                "what interrupted downloads have left."
            )


def _write(path: Path, data: bytes) -> None:
    """Write the file atomically, since other processes read it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

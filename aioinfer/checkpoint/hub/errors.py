"""Says in one message why a download failed, and whether trying again can help."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, errors
from huggingface_hub.utils import get_token_to_send  # type: ignore[attr-defined]

from aioinfer.checkpoint.files import one_line
from aioinfer.errors import AioinferError, ConfigError, UnavailableError

_FULL = (errno.ENOSPC, errno.EDQUOT)
_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOENT)


def token() -> str | bool:
    """Return the Hub token, or False if there is none or its file cannot be read."""
    try:
        return get_token_to_send(None) or False
    except OSError:
        return False


@contextmanager
def explained(name: str, revision: str, cache: Path) -> Iterator[None]:
    """Turn the Hub client's errors into ours. `cache` is the model's own folder in the cache."""
    try:
        yield
    except AioinferError:
        raise
    except Exception as error:  # from the Hub's client, its HTTP library or Xet
        raise _explain(error, name, revision, cache) from error


def _explain(error: BaseException, name: str, revision: str, cache: Path) -> AioinferError:
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    if isinstance(error, errors.HfHubHTTPError) and (refusal := _refusal(error, name, revision)):
        return ConfigError(refusal)
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 429:
        wait = re.search(r"\bt=(\d+)", error.response.headers.get("RateLimit", ""))
        hint = "" if token() else " With HF_TOKEN set, its limit is higher."
        return UnavailableError(
            f"{name} has to be downloaded, and the Hub has had too many requests (HTTP 429). "
            f"Try again in {f'{wait[1]} s' if wait else 'a few minutes'}.{hint}"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return ConfigError(
            f"{name} is not wholly in {cache.parent}, and HF_HUB_OFFLINE forbids downloading it. "
            "Unset that, or name a folder."
        )
    # Xet's errors have the text of the system's error, but not its errno.
    if any(os.strerror(code) in str(error) for code in _FULL):
        return ConfigError(
            f"The disk filled up while {name} was downloading to {cache.parent}. Make room, or "
            "pass --download-dir."
        )
    if isinstance(error, OSError) and error.errno in _UNWRITABLE:
        return ConfigError(
            f"{name} cannot be downloaded to {cache.parent}: {one_line(error)}. Pass "
            "--download-dir or set HF_HOME to a folder that this user may write."
        )
    return UnavailableError(
        f"{name} has to be downloaded, and the Hub at {constants.ENDPOINT} is out of reach: "
        f"{one_line(error)}. Check the network, HTTPS_PROXY and HF_ENDPOINT, or name a folder."
    )


def _refusal(error: errors.HfHubHTTPError, name: str, revision: str) -> str | None:
    log_in = "set HF_TOKEN or run `hf auth login`"
    if isinstance(error, errors.GatedRepoError):
        advice = "with the account that your token belongs to" if token() else f"and {log_in}"
        return f"{name} is gated. Ask for access at {constants.ENDPOINT}/{name} {advice}."
    if isinstance(error, errors.RevisionNotFoundError):
        return (
            f"{name} has no revision {revision!r}. Give --revision one of the branches, tags or "
            f"commits at {constants.ENDPOINT}/{name}."
        )
    status = error.response.status_code
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return (
            f"{name} is neither a folder nor a model on the Hub. Check the spelling; if the model "
            f"is private, {log_in}."
        )
    if status == 402:
        return (
            f"The Hub withholds {name} until a bill is paid (HTTP 402). Check the billing of the "
            "account that owns it, and of the one that your token belongs to."
        )
    if status in (401, 403):
        return (
            f"The Hub refuses access to {name} (HTTP {status}). The token may have expired or lack "
            f"the right to read it: {log_in}."
        )
    return None

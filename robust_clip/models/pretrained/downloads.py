"""Downloads a model's files from the Hugging Face hub, and says why if it cannot."""

# The library is an extra.
# ruff: noqa: PLC0415

import errno
import pathlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

from robust_clip._src.errors import InputError

# The statuses of a hub that is busy or briefly down.
_PASSING = (429, 500, 502, 503, 504)
# The seconds before each further try, unless the hub says how long to wait; and the most to wait.
_WAITS, _LONGEST_WAIT = (1, 2, 4, 8), 60
_OFFLINE = (
    "To work offline, name a folder that holds the model, or copy ~/.cache/huggingface from a "
    "machine on which robust-clip has used it."
)


def download(name: str, revision: str | None, patterns: Sequence[str]) -> pathlib.Path:
    """The folder of the cache that holds the files which match. With no revision, the newest."""
    import huggingface_hub
    from huggingface_hub.utils import disable_progress_bars

    waits = iter(_WAITS)
    while True:
        try:
            with disable_progress_bars():
                folder = huggingface_hub.snapshot_download(
                    name, revision=revision, allow_patterns=list(patterns)
                )
            return pathlib.Path(folder)
        except Exception as error:  # The network fails in many ways.
            # The library tries again for a file, but not for its first request.
            response, wait = _response(error), next(waits, None)
            if wait is None or response is None or response.status_code not in _PASSING:
                raise InputError(_why(name, revision, error)) from error
            asked = response.headers.get("Retry-After", "")
            time.sleep(min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else wait)


def check_absent(name: str, revision: str, file: str) -> None:
    """For a file that the cache lacks: refuses unless the cache shows that the hub lacks it too."""
    import huggingface_hub
    from huggingface_hub import errors

    try:
        listed = huggingface_hub.get_cached_repo_tree(name, revision=revision)
        is_absent = file not in {entry.path for entry in listed}
    except errors.CachedRepoTreeNotFoundError:
        # For a file that was once asked for in vain, this gives a marker.
        marker = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
        is_absent = marker is not None
    if not is_absent:
        raise InputError(
            f"The cached copy of {name} may be incomplete: it has no {file}, which can change its "
            f"vectors. Run this once with a network. {_OFFLINE}"
        )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _response(error: Exception) -> Any:
    """What the hub answered, if it did."""
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response for response in responses if response is not None), None)


def _why(name: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub import errors

    response = _response(error)
    status = None if response is None else response.status_code
    is_unknown = isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError)
    if isinstance(error, errors.GatedRepoError):
        return (
            f"The model {name} is gated. Accept its terms on its Hugging Face page, then log in "
            "with `hf auth login` or set HF_TOKEN."
        )
    # To a caller with no token, the hub also answers 401 for a model that does not exist.
    if status == 401 and (not is_unknown or "authorization" in response.request.headers):
        return (
            f"Hugging Face refused your token when asked for {name}. Renew it with "
            "`hf auth login`, or correct HF_TOKEN. A public model needs none."
        )
    if is_unknown:
        return (
            f"There is no folder {name}, and Hugging Face has no such model. Check the spelling, "
            "which is OWNER/MODEL. For a private model, log in with `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"Hugging Face no longer has revision {revision or 'main'} of {name}. {_OFFLINE}"
    if status in _PASSING:
        state = "limiting your requests" if status == 429 else "unavailable"
        return (
            f"Hugging Face is {state} (HTTP {status}), and {len(_WAITS) + 1} tries to download "
            f"{name} failed. Try again in a few minutes."
        )
    if status == 403:
        return (
            f"Access to {name} is forbidden (HTTP 403). Check your token's permissions, and any "
            "proxy."
        )
    if isinstance(error, errors.IncompleteSnapshotError):
        return (
            f"The cached copy of {name} is incomplete, and Hugging Face cannot be reached. Run "
            f"this once with a network. {_OFFLINE}"
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
        return f"The model {name} cannot be saved ({error}). Set HF_HOME to another folder."
    reason = str(error.__cause__ or error).strip().split("\n")[0][:200]
    return (
        f"Could not download the model {name} ({reason}). Check the name and the network. "
        f"{_OFFLINE}"
    )

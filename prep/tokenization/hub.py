"""A tokenizer's or a model's files from the Hub, through the standard Hugging Face cache."""

import logging
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from prep.core.errors import TryLater, UsageError, is_bad_hub_token
from prep.core.interrupts import with_deadline

log = logging.getLogger(__name__)

# huggingface_hub lets HF_HUB_*_TIMEOUT override its timeouts, so these deadlines are our own.
ANSWER_SECONDS = 20.0
SLOWEST_BYTES_PER_SECOND = 200_000


def snapshot(
    repo: str,
    revision: str | None,
    vocabularies: Sequence[str],
    configs: Sequence[str],
    vital: Sequence[str] = (),
    noun: str = "tokenizer",
) -> Path:
    """A folder with the first of `vocabularies` that the repository has, and its `configs`.

    The cache comes first, so that a scheduled build keeps its ids when the repository changes.
    If the Hub does not answer, a cache will do that has the first config and the `vital` ones.
    """
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repo):
        raise UsageError(f"{noun.title()} {repo} is neither an existing path nor a Hub id.")
    revision = revision or "main"
    cached = _cached(repo, revision)
    if cached and _is_complete(cached, vocabularies, configs):
        return cached
    try:
        # Finish the commit that is partly here, rather than move to a newer one.
        return _download(repo, cached.name if cached else revision, vocabularies, configs)
    except Exception as error:  # The HTTP client, and so its errors, change between releases.
        if cached and _is_complete(cached, vocabularies, [configs[0], *vital]):
            log.info("The Hub did not answer, so %s %s comes from the cache.", noun, repo)
            return cached
        raise _translate_error(error, noun, repo, revision) from error


def matching_files(repo: str, commit: str, patterns: Sequence[str]) -> Path:
    """A folder with those of a model's files that match, from the top of its repository."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    silence = not (sys.stderr.isatty() or are_progress_bars_disabled())
    if silence:  # A log would get a bar from every worker, even for files that are here already.
        disable_progress_bars()
    try:
        return Path(
            snapshot_download(
                repo, revision=commit, allow_patterns=list(patterns), ignore_patterns="*/*"
            )
        )
    except Exception as error:
        raise _translate_error(error, "model", repo, commit) from error
    finally:
        if silence:
            enable_progress_bars()


def _cached(repo: str, revision: str) -> Path | None:
    # The cache's layout is documented, and importing the library's look-up would take longer
    # than the rest of an unchanged build.
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(HF_HUB_CACHE, "--".join(["models", *repo.split("/")]))
    with suppress(OSError):
        revision = (root / "refs" / revision).read_text().strip()
    folder = root / "snapshots" / revision
    return folder if folder.is_dir() else None


def _no_exist_path(folder: Path, name: str) -> Path:
    """Where the cache notes that a commit has no such file."""
    return folder.parents[1] / ".no_exist" / folder.name / name


def _is_complete(folder: Path, vocabularies: Sequence[str], configs: Sequence[str]) -> bool:
    wanted = [name for name in vocabularies if not _no_exist_path(folder, name).exists()][:1]
    wanted += [name for name in configs if not _no_exist_path(folder, name).exists()]
    return all((folder / name).exists() for name in wanted)


def _download(
    repo: str, revision: str, vocabularies: Sequence[str], configs: Sequence[str]
) -> Path:
    found = {}
    for name in [*configs, *vocabularies]:
        found[name] = _fetch(repo, revision, name)
        if found[name] and name in vocabularies:
            break
    folder = next((path.parent for path in found.values() if path), None)
    if folder is None:
        raise LookupError(repo)
    # The library does not note a missing file when a mirror reports it.
    for name in (name for name in found if not found[name]):
        with suppress(OSError):
            _no_exist_path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            _no_exist_path(folder, name).touch()
    return folder


def _fetch(repo: str, revision: str, name: str) -> Path | None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    url = hf_hub_url(repo, name, revision=revision)
    try:
        # Unlike a download, this does not retry, so a dead network is reported at once.
        size = with_deadline(ANSWER_SECONDS, lambda: get_hf_file_metadata(url)).size or 0
    except Exception as error:
        if _status(error) == HTTPStatus.NOT_FOUND:
            return None
        raise
    seconds = ANSWER_SECONDS + size / SLOWEST_BYTES_PER_SECOND
    return Path(with_deadline(seconds, lambda: hf_hub_download(repo, name, revision=revision)))


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _translate_error(error: Exception, noun: str, repo: str, revision: str) -> Exception:
    from huggingface_hub.errors import HFValidationError

    if _status(error) and is_bad_hub_token(vars(error)["response"]):
        return UsageError(
            f"The Hub refuses your token for {noun} {repo}: it is revoked, expired or mistyped. "
            "Make a new one, then set HF_TOKEN or run `hf auth login`."
        )
    if _status(error) in (400, 401, 403) or isinstance(error, LookupError | HFValidationError):
        return UsageError(
            f"{noun.title()} {repo} is not a local path, and the Hub does not offer it at revision "
            f"{revision}. Check the spelling; for a private or gated model, set HF_TOKEN."
        )
    if isinstance(error, OSError) and error.filename:
        return UsageError(
            f"Cannot save {noun} {repo} in {error.filename}: {error.strerror}. "
            "Set HF_HOME to a folder that can be written."
        )
    reason = str(error).strip().partition("\n")[0] or "no answer"
    instead = "--tokenizer a local folder, tokenizer.json or .model file, or `bytes`"
    return TryLater(
        f"Cannot reach the Hub to fetch {noun} {repo} ({reason}). Try again later, or give "
        f"{instead if noun == 'tokenizer' else 'a local folder'}."
    )

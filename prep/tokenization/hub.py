"""A tokenizer's files from the Hub, through the standard Hugging Face cache."""

import logging
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from prep.errors import TryLater, UsageError

log = logging.getLogger(__name__)

ANSWER_SECONDS = 20.0
DOWNLOAD_SECONDS = 600.0  # For the vocabulary, once the Hub has answered.


def snapshot(
    repo: str, revision: str | None, vocabularies: Sequence[str], configs: Sequence[str]
) -> Path:
    """A folder with the first of `vocabularies` that the repository has, and its `configs`.

    The cache comes first, so that a scheduled build keeps its ids when the repository changes.
    """
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repo):
        raise UsageError(f"Tokenizer {repo} is neither an existing path nor a Hub id.")
    revision = revision or "main"
    folder = _cached(repo, revision)
    if folder and _is_complete(folder, vocabularies, configs):
        return folder
    try:
        # Finish the commit that is partly here, rather than move to a newer one.
        _download(repo, folder.name if folder else revision, vocabularies, configs)
    except TryLater:
        if not (folder and all((folder / names[0]).exists() for names in (vocabularies, configs))):
            raise
        log.info("The Hub cannot be reached, so tokenizer %s comes from the cache.", repo)
    if folder := _cached(repo, revision):
        return folder
    raise UsageError(f"The Hub repository {repo} holds no tokenizer. Check tokenizer.name.")


def _cached(repo: str, revision: str) -> Path | None:
    # The cache's layout is documented, and importing the library's look-up would take longer
    # than the rest of an unchanged build.
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(HF_HUB_CACHE, "--".join(["models", *repo.split("/")]))
    with suppress(OSError):
        revision = (root / "refs" / revision).read_text().strip()
    folder = root / "snapshots" / revision
    return folder if folder.is_dir() else None


def _is_complete(folder: Path, vocabularies: Sequence[str], configs: Sequence[str]) -> bool:
    absent = folder.parents[1] / ".no_exist" / folder.name
    wanted = [name for name in vocabularies if not (absent / name).exists()][:1]
    wanted += [name for name in configs if not (absent / name).exists()]
    return all((folder / name).exists() for name in wanted)


def _download(
    repo: str, revision: str, vocabularies: Sequence[str], configs: Sequence[str]
) -> None:
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    def exists(request: Callable[[], object], seconds: float) -> bool:
        try:
            _within(seconds, request)
        except errors.RemoteEntryNotFoundError:
            return False
        return True

    def fetch(name: str, seconds: float) -> bool:
        return exists(lambda: hf_hub_download(repo, name, revision=revision), seconds)

    try:
        # Unlike a download, this does not retry, so a dead network is reported at once.
        url = hf_hub_url(repo, vocabularies[0], revision=revision)
        exists(lambda: get_hf_file_metadata(url, timeout=ANSWER_SECONDS), ANSWER_SECONDS)
        for name in configs:
            fetch(name, ANSWER_SECONDS)
        any(fetch(name, DOWNLOAD_SECONDS) for name in vocabularies)
    except Exception as error:  # The HTTP client, and so its errors, change between releases.
        raise _explained(error, repo, revision) from error


def _within(seconds: float, request: Callable[[], object]) -> None:
    """The library lets HF_HUB_*_TIMEOUT override its arguments, so we keep our own deadline."""
    outcome: Future[object] = Future()

    def run() -> None:
        try:
            outcome.set_result(request())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    outcome.result(seconds)


def _explained(error: Exception, repo: str, revision: str) -> Exception:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (400, 401, 403, 404) or type(error).__name__ == "HFValidationError":
        return UsageError(
            f"Tokenizer {repo} is not a local path, and the Hub does not offer it at revision "
            f"{revision}. Check the spelling; for a private or gated model, set HF_TOKEN."
        )
    if isinstance(error, OSError) and error.filename:
        return UsageError(
            f"Cannot save tokenizer {repo} in {error.filename}: {error.strerror}. "
            "Set HF_HOME to a folder that can be written."
        )
    reason = str(error).strip().partition("\n")[0] or "no answer"
    return TryLater(
        f"Cannot reach the Hub to fetch tokenizer {repo} ({reason}). Try again later, or give "
        "--tokenizer a local folder, tokenizer.json or .model file, or `bytes`."
    )

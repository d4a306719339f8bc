"""After the last step: export the model and push it. All of it can be redone after a crash."""

import shlex
import shutil
from pathlib import Path

from prep.core.errors import ShardmillError, TryLater, UsageError
from trainer.run import checkpoint
from trainer.run.folder import LOSS_PLOT, MODEL, atomic_folder
from trainer.run.metrics import describe_sources, describe_validation, read_metrics
from trainer.run.pins import unpin_all
from trainer.run.plot import draw_losses
from trainer.run.record import Run
from trainer.run.tokenizer import chat_template


def finish(out: Path, run: Run, push_to: str | None) -> str:
    """Write `model/` and `loss.png`, unpin the datasets, and return a summary to print."""
    steps, lines = run.settings.steps, read_metrics(out)
    summary = [f"Finished {steps:,} steps."]
    if (out / MODEL).is_dir():
        summary = [
            f"{out} has already finished its {steps:,} steps. A new run needs another --out."
        ]
    else:
        last_checkpoint = checkpoint.folder_for(out, steps)
        checkpoint.verify_model(last_checkpoint)
        draw_losses(run, lines, out / LOSS_PLOT)
        with atomic_folder(out / MODEL) as folder:
            ignore = shutil.ignore_patterns(*checkpoint.NOT_MODEL_FILES)
            shutil.copytree(last_checkpoint, folder, ignore=ignore, dirs_exist_ok=True)
    unpin_all(out, run.versions())
    if lines and "val_loss" in lines[-1]:
        summary.append(describe_validation(lines[-1]))
    summary += describe_sources(lines[-1]) if lines else []
    summary.append(f"The model is in {out / MODEL}.")
    if chat_template(out / MODEL):
        command = f"python -m trainer.sample {shlex.quote(str(out))} --chat --prompt Hello"
        summary.append(f"Ask it something with: {command}")
    if push_to:
        summary.append(f"Pushed it to {_push(out / MODEL, push_to)}.")
    return "\n".join(summary)


def check_hub(name: str) -> None:
    """Check `--push-to-hub` before training, so that a mistake does not show only at the end."""
    try:
        from huggingface_hub import get_token
        from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
    except ImportError:
        raise UsageError("--push-to-hub needs huggingface_hub. Install it.") from None
    try:
        validate_repo_id(name)
    except ValueError as error:
        raise UsageError(f"--push-to-hub {name}: {error}") from error
    if get_token() is None:
        raise UsageError("--push-to-hub needs a token. Set HF_TOKEN, or run `hf auth login`.")


def _push(folder: Path, name: str) -> str:
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        repo = api.create_repo(name, private=True, exist_ok=True)
        api.upload_folder(repo_id=repo.repo_id, folder_path=folder, commit_message="Add the model")
    except Exception as error:  # The Hub's client also raises its HTTP library's errors.
        status = getattr(getattr(error, "response", None), "status_code", 500)
        kind = ShardmillError if 400 <= status < 500 and status != 429 else TryLater
        advice = "Check that your token may write there. " if status in (401, 403) else ""
        reason = str(error).strip().partition("\n")[0]
        raise kind(
            f"Cannot push to {name}: {reason}\n{advice}The model is safe in {folder}, and the "
            "same command tries the push again."
        ) from error
    return str(repo)

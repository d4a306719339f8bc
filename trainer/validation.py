"""Validation metrics, which do not depend on how the rows are divided among ranks."""

import logging
import math
from itertools import compress

import numpy as np
import torch

from prep.core.printable import some_of
from prep.dataset import Batches, Rows
from prep.dataset.ahead import hold_if_room
from prep.dataset.batches import each_row_once_in
from trainer.learner import Learner, micro_batches
from trainer.run.datasets import causal_rows, mix_weights
from trainer.run.record import Run
from trainer.run.tokenizer import token_bytes

log = logging.getLogger(__name__)

_WINDOWED_TOKENS = 2**25
_ENOUGH_TOKENS = 2**17  # For a validation loss that shows the trend.


def default_rows(trained: int, seq_len: int) -> int:
    """The rows to evaluate after training on `trained`. A fiftieth takes under 1% of the time."""
    return max(32, trained // 50, min(trained // 4, _ENOUGH_TOKENS // seq_len))


class Validation:
    """Call it with a step to evaluate the model. It is false if no dataset has validation rows."""

    def __init__(self, run: Run, training: Batches, learner: Learner) -> None:
        settings = learner.settings
        self.run, self.learner = run, learner
        self.by_source = bool(run.source_names)
        # The weights in --shards, and not a stage's, so that the loss is comparable across stages.
        weights = mix_weights(run.datasets) or [len(rows) for rows in training.sources]
        all_rows = causal_rows(run.datasets, "val", settings.pack, settings.seq_len)
        sources = list(zip(run.stages[-1].names, all_rows, weights, strict=True))
        seen = [ref.version in run.unvalidated for ref in run.datasets]
        self.trained_on = [name for name, _, _ in compress(sources, seen)]
        sources = [source for source in sources if source[0] not in self.trained_on]
        self.parts = [(name, rows, weight) for name, rows, weight in sources if len(rows)]
        self._holds: dict[Rows, object] = {}
        self.missing = [name for name, rows, _ in sources if not len(rows)]

    def __bool__(self) -> bool:
        return bool(self.parts)

    def log_missing(self) -> None:
        reason = "split is empty or shorter than a row"
        outcome = "val_loss leaves that data out" if self else "there is no evaluation"
        if self.trained_on:
            log.warning(
                f"The validation documents of {some_of(self.trained_on, len(self.trained_on))} may "
                "have been trained on, since other data for these weights was split another "
                f"way, so {outcome}. To measure a loss, build with --val and files that they "
                "have not seen, or build the datasets as one mix."
            )
        if self.missing and self.by_source:
            log.warning(
                f"No validation rows in {some_of(self.missing, len(self.missing))}: the {reason}, "
                f"so {outcome}. A greater val_fraction in the recipe holds out more."
            )
        elif self.missing:
            log.info(f"The validation {reason}, so there is no evaluation.")

    def __call__(self, step: int) -> dict[str, float]:
        run, settings = self.run, self.run.settings
        trained = settings.global_batch * (step if step == settings.steps else run.eval_every)
        max_rows = run.options.eval_rows or default_rows(trained, settings.seq_len)
        loss = accuracy = text_bytes = total_weight = 0.0
        counted, own_losses = 0, {}
        for name, rows, weight in self.parts:
            nats, correct, targets, target_bytes = self._sums(rows, max_rows)
            if targets and self.by_source:
                own_losses[f"val_loss/{name}"] = nats / targets
            if targets and weight:
                loss += weight * nats / targets
                accuracy += weight * correct / targets
                average = rows.split.text_bytes / rows.split.tokens
                text_bytes += weight * (target_bytes / targets or average)
                total_weight += weight
                counted += round(targets)
        if not counted:
            return own_losses
        return {
            "val_loss": loss / total_weight,
            "val_perplexity": math.exp(min(loss / total_weight, 700)),
            "val_bits_per_byte": loss / text_bytes / math.log(2),
            "val_accuracy": accuracy / total_weight,
            "val_targets": counted,
            **own_losses,
        }

    @torch.no_grad()
    def _sums(self, rows: Rows, max_rows: int) -> list[float]:
        """The summed loss, the correct predictions, the targets and their bytes, over all ranks.

        Bytes are counted only for conversations, whose answers are not like their other tokens.
        """
        model, compute, world = self.learner.model, self.learner.compute, self.learner.world
        sums = torch.zeros(4, dtype=torch.float64, device=compute.device)
        size, masked = compute.micro_batch, self.learner.settings.document_mask
        shards = shards_to_read(rows, self.learner.settings.shuffle_window)
        if rows not in self._holds:
            self._holds[rows] = hold_if_room(rows, shards)
        sizes = token_bytes(rows.split.dataset.tokenizer_path) if rows.split.masked else None

        def add_own_rows() -> None:
            # Every batch has `size` rows, as in training, so nothing is compiled for another size.
            for arrays in each_row_once_in(rows, shards, size, world.rank, world.size, max_rows):
                batch = {key: torch.from_numpy(a).to(compute.device) for key, a in arrays.items()}
                for part in micro_batches(batch, size, masked):
                    sums[:3] += model.score(*part)
                if sizes is not None:
                    sums[3] += int(sizes[arrays["targets"][arrays["targets"] >= 0]].sum())

        model.eval()
        try:
            with compute.autocast():
                world.run_on_all(add_own_rows)
        finally:
            model.train()
        return world.all_reduce_sum(sums).tolist()


def shards_to_read(rows: Rows, window: int | None) -> list[int]:
    """All that have rows. With a window, only some of a large split, evenly spread.

    Otherwise each evaluation could download more than all the steps before it did.
    """
    shards: list[int] = np.flatnonzero(np.diff(rows.first_rows)).tolist()
    count = len(shards)
    if window:
        count = min(count, max(window, count * _WINDOWED_TOKENS // rows.split.tokens))
    return [shards[number * len(shards) // count] for number in range(count)]

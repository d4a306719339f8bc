"""Validation figures that do not depend on how the rows are divided among ranks."""

import math
from collections.abc import Sequence

import torch
from torch.nn import functional as F

from prep.dataset import Batches, Rows
from prep.dataset.batches import each_row_once
from trainer.learner import Learner, micro_batches
from trainer.model import IGNORE
from trainer.run import Source, rows_of, weights_of


class Validation:
    def __init__(self, sources: Sequence[Source], training: Batches, learner: Learner) -> None:
        settings = learner.settings
        self.learner = learner
        self.parts: list[tuple[Rows, float, float]] = []
        # A mix is judged in the proportions that it is trained in.
        weights = weights_of(sources) or [len(rows) for rows in training.sources]
        all_rows = rows_of(sources, "val", settings.pack, settings.seq_len)
        for rows, weight in zip(all_rows, weights, strict=True):
            if len(rows):
                self.parts.append((rows, weight, rows.split.text_bytes / rows.split.tokens))

    def __bool__(self) -> bool:
        return bool(self.parts)

    def __call__(self, most_rows: int) -> dict[str, float]:
        loss = accuracy = text_bytes = shares = 0.0
        counted = 0
        for rows, weight, bytes_per_token in self.parts:
            nats, correct, targets = self._sums(rows, most_rows)
            if targets:
                loss += weight * nats / targets
                accuracy += weight * correct / targets
                text_bytes += weight * bytes_per_token
                shares += weight
                counted += round(targets)
        if not counted:
            return {}
        return {
            "val_loss": loss / shares,
            "val_perplexity": math.exp(min(loss / shares, 700)),
            "val_bits_per_byte": loss / text_bytes / math.log(2),
            "val_accuracy": accuracy / shares,
            "val_targets": counted,
        }

    @torch.no_grad()
    def _sums(self, rows: Rows, most_rows: int) -> list[float]:
        """Loss, right guesses and targets, over all ranks."""
        model, machine, world = self.learner.model, self.learner.machine, self.learner.world
        sums = torch.zeros(3, dtype=torch.float64, device=machine.device)
        size, masked = machine.micro_batch, self.learner.settings.document_mask
        model.eval()
        # Compiling again for each short last batch would cost more than it saves.
        with torch.compiler.set_stance("force_eager"), machine.autocast():
            for arrays in each_row_once(rows, size, world.rank, world.size, limit=most_rows):
                batch = {key: torch.from_numpy(a).to(machine.device) for key, a in arrays.items()}
                for ids, targets, positions in micro_batches(batch, size, masked):
                    # Row by row, so that only one row's logits are ever held in 32 bits.
                    for logits, wanted in zip(model.logits(ids, positions), targets, strict=True):
                        sums[0] += F.cross_entropy(logits.float(), wanted, reduction="sum")
                        sums[1] += (logits.argmax(-1) == wanted).sum()
                        sums[2] += (wanted != IGNORE).sum()
        model.train()
        return world.sum(sums).tolist()

"""Bits a byte of one model on held-out text. `trainer.evaluate` is its command."""

"""Whether one dataset trains a better model than another. `trainer.compare` is its command."""

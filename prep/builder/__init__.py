"""Recipe -> units -> shards -> a published version. `run.py` tells the whole story."""

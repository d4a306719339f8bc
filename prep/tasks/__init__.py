"""How work gets done: the cache, its keys, and the executor that runs whatever the cache lacks."""

"""How work gets done: the cache, and the executor that runs whatever the cache lacks."""

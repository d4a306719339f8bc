"""A light DDP worker that trains on shards. Its commands are public; its modules are not."""

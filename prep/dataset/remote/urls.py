from prep.store import is_url as is_url  # FORWARD: use prep.store.is_url

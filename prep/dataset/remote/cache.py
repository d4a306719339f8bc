# FORWARD: use prep.store.cache
from prep.store.cache import TooSmall, gigabytes

__all__ = ["TooSmall", "gigabytes"]

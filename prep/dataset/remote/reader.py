# FORWARD: use `if cached := rows.split.dataset.cached`, and then `cached.fetcher.cache`
from typing import Any


class _AtUrl(type):
    def __instancecheck__(cls, rows: Any) -> bool:
        return rows.split.dataset.cached is not None


RemoteRows: Any = _AtUrl("RemoteRows", (), {})

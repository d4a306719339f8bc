"""Expected failures. Each message says what is wrong, where, and what to do."""

import re
from typing import Any


class ShardmillError(Exception):
    """A failure that a command reports in a few lines, without a traceback."""

    exit_code = 1


class DataError(ShardmillError):
    """Bad input, or a dataset that cannot be read."""


class UsageError(ShardmillError):
    """A wrong flag, argument or recipe."""

    exit_code = 2


class MissingExtra(UsageError):
    """An optional part of shardmill is not installed."""

    def __init__(self, what: str, extra: str) -> None:
        super().__init__(what, extra)  # So that it can be pickled.
        self.extra = extra

    def __str__(self) -> str:
        return (
            f"{self.args[0]} needs the extra `{self.extra}`. "
            f"In shardmill's folder, run: pip install '.[{self.extra}]'"
        )


class TryLater(ShardmillError):
    """The same command may well work later: a lock is held, or the network is down."""

    exit_code = 75


class DamagedFile(DataError):
    """A source file is truncated or corrupt, so none of it can be trusted."""


class Locked(TryLater):
    """Another command holds a dataset's lock, so this one must not write to it."""


class StartOver(Exception):
    """No failure: a build has learned something that affects its units, and must run again."""


def is_temporary(http_status: int) -> bool:
    """Whether the same request may succeed later. 501 and 505 mean "not supported"."""
    return http_status in (408, 425, 429) or (http_status >= 500 and http_status not in (501, 505))


def is_bad_hub_token(response: Any) -> bool:
    """The Hub answers 401 for a missing repository too, and only a header tells the two apart."""
    message = response.headers.get("X-Error-Message", "") if response.status_code == 401 else ""
    return bool(re.search(r"(?i)invalid credentials|token.* (expired|revoked|invalid)", message))

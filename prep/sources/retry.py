"""Retries with exponential backoff."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

import tenacity

from prep.core.errors import TryLater
from prep.core.interrupts import with_deadline

log = logging.getLogger(__name__)

T = TypeVar("T")

FIRST_WAIT_S = 0.5
DEADLINE_S = 20.0
_LONGEST_WAIT_S = 300  # The Hub's rate limits last five minutes.
# A server that never answered is given up on in seconds; one that was working gets a minute.
FEW_ATTEMPTS, MANY_ATTEMPTS = 5, 8


class Transient(Exception):
    """A failure that a retry may cure. Its message holds no URL, so it is safe to show."""

    def __init__(self, reason: str, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


def retried(action: Callable[[], T], shown: str, attempts: int = MANY_ATTEMPTS) -> T:
    def wait(state: tenacity.RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, Transient)
        backoff: float = FIRST_WAIT_S * 2 ** (state.attempt_number - 1)
        seconds = min(max(backoff, error.retry_after), _LONGEST_WAIT_S)
        if seconds > 2 and state.attempt_number < attempts:
            log.info("%s: %s; trying again in %.0f s.", shown, error, seconds)
        return seconds

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Transient),
        stop=tenacity.stop_after_attempt(attempts),
        wait=wait,
        reraise=True,
    )
    try:
        return retrying(action)
    except Transient as error:
        raise TryLater(f"Cannot reach {shown}: {error}.") from None


def retried_briefly(action: Callable[[], T], shown: str) -> T:
    """For the small requests at the start of a build, which should fail within seconds.

    The deadline covers the attempts and not the waits, since a rate limit can last minutes.
    """
    seconds_left = DEADLINE_S

    def attempt() -> T:
        nonlocal seconds_left
        started = time.monotonic()
        try:
            return with_deadline(seconds_left, action)
        except TimeoutError:
            raise TryLater(f"Cannot reach {shown}: no usable answer in {DEADLINE_S:g} s.") from None
        finally:
            seconds_left -= time.monotonic() - started

    return retried(attempt, shown, FEW_ATTEMPTS)

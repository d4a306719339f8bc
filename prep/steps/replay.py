"""A recipe's steps as its log of drops records them, so that the report page can run them again.

Only steps that measure or rewrite a text by their settings alone are recorded in full. The rest
leave just their name: the page runs none of the user's code, and a function's arguments may be
secret.
"""

import json
from typing import NamedTuple

import msgspec

from prep.steps import Curator
from prep.steps.by_name import step_class
from prep.steps.minhash import MinHash
from prep.steps.plain import Length, Tidy
from prep.steps.step import Step

_PLAIN: dict[str, type[Step]] = {kind.name: kind for kind in (Tidy, Length, MinHash)}


class LoggedStep(NamedTuple):
    name: str
    settings: str | None  # As JSON.

    def load(self) -> Step | None:
        if self.settings is None:
            return None
        kind = _PLAIN.get(self.name) or step_class(self.name)
        return msgspec.convert(json.loads(self.settings), kind).load()


def logged_steps(curator: Curator) -> list[LoggedStep]:
    """In the order of the funnel's rows, and then the annotators."""
    return [
        LoggedStep(step.name, json.dumps(msgspec.to_builtins(step)) if step.replayable else None)
        for step in curator.steps + curator.annotators
    ]

"""`barred.json`: the versions of a folder that hold a document which was taken down.

The build works this out, so a trainer reads one small file and none of the hashes.
"""

import json

from prep.core.errors import DataError
from prep.dataset.versions import read_optional
from prep.store import Store

BARRED = "barred.json"


def why_barred(store: Store, version: str) -> str | None:
    """What the version holds, if it may not be trained on."""
    if (data := read_optional(store, BARRED)) is None:
        return None
    try:
        finding: str | None = json.loads(data)["barred"].get(version)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DataError(
            f"{store.shown(BARRED)} is damaged, so it is not known which versions hold an excluded "
            "document. Run the dataset's build or its `prep sync` again, which writes it anew."
        ) from None
    return finding

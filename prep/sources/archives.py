"""Which of the members of an archive are the corpus: those that would be in a folder."""

import logging
import re
from collections.abc import Callable

from prep.core.errors import DataError
from prep.core.printable import one_line, some_of
from prep.recipe.settings import SourceSettings
from prep.sources import delta, folders, split_names
from prep.sources.file import SourceFile

log = logging.getLogger(__name__)

# `datasets` leaves copies of a saved dataset's rows beside its data files.
_CACHED_COPY = re.compile(r"(^|/)cache-[0-9a-f]{16}\w*\.arrow$")


class MemberFilter:
    """Judges each member as it goes by, since coming back may cost a pass over the archive."""

    def __init__(self, archive: SourceFile, settings: SourceSettings) -> None:
        self._archive = archive
        self._files: dict[str, SourceFile] = {}  # These two are by path.
        self._kinds: dict[str, folders.Kind] = {}
        self._links: list[str] = []
        self._filter = folders.FileFilter(
            settings, "", kind_of=lambda file: self._kinds[file.path], in_archive=True
        )

    def add(self, name: str, size: int, read_start: Callable[[int], bytes] | None) -> str:
        """The member's path, as if it were unpacked. A link has no `read_start`."""
        archive = self._archive
        parts = [part for part in name.split("/") if part not in ("", ".", "..")]
        name = "/".join(parts)
        path, shown = f"{archive.path}/{name}", f"{archive.shown}/{one_line(name)}"
        self._files.pop(path, None)  # Unpacking keeps the last member of each name.
        if self._filter.is_excluded_under(archive.path, path):
            return path
        if delta.LOG in parts:
            raise DataError(f"{archive.shown} holds a Delta table. Unpack it, and name the folder.")
        if folders.is_hidden(name):
            return path
        if read_start is None:
            self._links.append(shown)
            return path
        file = SourceFile("", path, shown, size, "", remote=False, settled=True, seekable=False)
        kind = "other" if _CACHED_COPY.search(name) else folders.file_kind(file, read_start)
        if kind == "archive":
            raise nested(file)
        self._files[path], self._kinds[path] = file, kind
        return path

    def chosen(self) -> list[SourceFile]:
        """In the order in which they were added."""
        if self._links:
            log.warning(
                "Passed over %s. Links in an archive are not followed.", some_of(self._links)
            )
        root, files = self._archive.path, list(self._files.values())
        files = self._filter.choose(root, files)
        train = {file.path for file in split_names.divide(root, files, self._filter, False)[0]}
        if not train:
            log.warning("%s holds no file that can be read.", self._archive.shown)
        return [file for file in files if file.path in train]


def nested(member: SourceFile) -> DataError:
    return DataError(
        f"{member.shown} is an archive inside an archive, which is not read. Leave it out with "
        "source.exclude, or unpack the outer archive and name the inner one."
    )

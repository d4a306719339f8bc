"""Which of the files in a folder, or of the members of an archive, are the corpus.

Three things leave a file out, in this order: a pattern of `source.exclude`; its kind (kinds.py);
and a name or a card that marks it as held-out data (split_names.py).
"""

import difflib
import fnmatch
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from prep.core.errors import DataError, UsageError
from prep.core.formats import ARCHIVE_SUFFIXES, suffix_of
from prep.core.printable import one_line, some_of
from prep.recipe.settings import SourceSettings
from prep.sources import delta, split_names
from prep.sources.file import SourceFile
from prep.sources.kinds import Kind, file_kind, is_beside, kinds_of_data, with_text_modes
from prep.sources.split_names import CARD, VALIDATION_NAMES, all_names, has_held_out_word

log = logging.getLogger(__name__)

TOOL_FOLDERS = {"__pycache__", "__MACOSX", "_temporary", "_spark_metadata", delta.LOG}
CARD_BYTES = 1 << 20
# `datasets` leaves copies of a saved dataset's rows beside its data files.
_CACHED_COPY = re.compile(r"(^|/)cache-[0-9a-f]{16}\w*\.arrow$")


@dataclass(frozen=True)
class FileFilter:
    """Chooses among the files of folders, and records those that it leaves out."""

    settings: SourceSettings
    output: str  # The dataset's own folder, which is never input.
    passed_over: list[str] = field(default_factory=list)  # Full paths of what may be data.
    exclusions: Counter[str] = field(default_factory=Counter)  # Matches of each pattern.
    kind_of: Callable[[SourceFile], Kind] = file_kind
    in_archive: bool = False  # Its members cannot be named, so the advice differs.
    for_benchmarks: bool = False  # No setting could choose among their kinds, so all are read.
    named: set[str] = field(default_factory=set)  # The URLs that narrower entries have given.
    card_splits: dict[str, str] = field(default_factory=dict)  # By full path.

    def is_excluded(self, path: str) -> bool:
        """Whether a pattern in `source.exclude` matches the end of a file's or folder's path."""
        if not self.settings.exclude:
            return False
        matching = [one for one in self.settings.exclude if _compile_pattern(one).match(path)]
        self.exclusions.update(matching)
        return bool(matching)

    def is_excluded_under(self, root: str, path: str) -> bool:
        """A pattern may match a file, or any folder between it and `root`."""
        if not self.settings.exclude:
            return False
        start = len(_without_scheme(root)) + 1
        folders = (path[: slash.start()] for slash in re.compile("/").finditer(path, start))
        return any(map(self.is_excluded, (path, *folders)))

    def without_excluded(self, root: str, files: list[SourceFile]) -> list[SourceFile]:
        return [file for file in files if not self.is_excluded_under(root, file.path)]

    def check_unused_patterns(self, paths_read: Sequence[str]) -> None:
        """One may be meant for files yet to come, but not if it nearly names one that is read."""
        for pattern in sorted({*self.settings.exclude} - self.exclusions.keys()):
            if near := _nearly_matched(pattern, paths_read):
                raise UsageError(
                    f"source.exclude: {one_line(pattern)} matches no file, so {some_of(near, 3)} "
                    "would be read. Correct the pattern, which matches whole names, or remove it."
                )
            log.warning("source.exclude: %s matches no file.", one_line(pattern))

    def named_by_cards(self, files: list[SourceFile], cards: Mapping[str, str]) -> list[SourceFile]:
        """Under a card that names splits, only the files that it names. `cards` are by folder."""
        for folder, card in () if self.for_benchmarks else cards.items():
            start = f"{folder}/"
            inside = {f.path.removeprefix(start): f for f in files if f.path.startswith(start)}
            if splits := split_names.splits_by_card(card, inside):
                self.card_splits.update({start + name: split for name, split in splits.items()})
                unnamed = {file for name, file in inside.items() if name not in splits}
                self._pass_over([(file, self.kind_of(file)) for file in unnamed])
                files = [file for file in files if file not in unnamed]
        return files

    def choose(self, root: str, files: list[SourceFile]) -> list[SourceFile]:
        files = self.without_excluded(root, files)
        kinds = [(file, self.kind_of(file)) for file in files if file.url not in self.named]
        groups = kinds_of_data(kinds, self.settings.format)
        if len(groups) > 1 and not self.for_benchmarks:
            raise self._several_kinds(root, groups)
        wanted = {file.path for group in groups.values() for file in group}
        self._pass_over([(file, kind) for file, kind in kinds if file.path not in wanted])
        return [file for file in files if file.path in wanted or file.url in self.named]

    def _pass_over(self, kinds: list[tuple[SourceFile, Kind]]) -> None:
        may_matter = any(file.size and kind != "about" for file, kind in kinds)
        report([file.shown for file, _ in kinds], self.in_archive, may_matter)
        self.passed_over.extend(file.path for file, kind in kinds if kind != "about")

    def _several_kinds(self, root: str, groups: dict[str, list[SourceFile]]) -> UsageError:
        found = []
        for name, files in groups.items():
            data = [file for file in files if self.kind_of(file) != "about"]
            found.append(f"{name} ({some_of(sorted(_relative(root, data)), 3)})")
        return UsageError(
            f"{one_line(root)} holds {' and '.join(found)}, and either may be the corpus. Leave "
            "out what is not with source.exclude, as in --set source.exclude=NAME_OR_PATTERN. To "
            f"read both, {'unpack it and ' * self.in_archive}give one kind as a further input, as "
            "in FOLDER 'FOLDER/**/*.SUFFIX'."
        )


@cache
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    from fsspec.utils import glob_translate

    relative = re.sub(r"^(\w+://|~/|(\.{0,2}/)+)", "", pattern).rstrip("/")
    try:
        # Brackets may be a set of characters, or part of a name.
        forms = [glob_translate(f"**/{form}") for form in (relative, relative.replace("[", "[[]"))]
    except ValueError:
        raise UsageError(
            f"source.exclude has {pattern!r}, but ** must stand alone between slashes."
        ) from None
    return re.compile("|".join(forms), re.IGNORECASE)


def _nearly_matched(pattern: str, paths: Iterable[str]) -> list[str]:
    """Names that the pattern would match but for a suffix, a folder or a slip in spelling."""
    names = {name.lower(): name for path in paths for name in path.split("/")}
    folder, _, last = pattern.lower().rstrip("/*").rpartition("/")
    if "*" in last:  # Under a folder that is absent, it says nothing of the other files.
        near = [] if folder.strip("*") else fnmatch.filter(names, f"{last}*")
    else:
        # Another number of a series is no slip: the file that was meant has been deleted.
        series = re.compile(re.sub(r"\d", r"\\d", re.escape(last)))
        others = [name for name in names if name == last or not series.fullmatch(name)]
        near = fnmatch.filter(others, f"{last}[-_.]*")
        near = near or difflib.get_close_matches(last, others, cutoff=0.8)
    return sorted(names[name] for name in near)


def _without_scheme(root: str) -> str:
    return (root.partition("://")[2] or root).rstrip("/")


def _relative(root: str, files: list[SourceFile]) -> dict[str, SourceFile]:
    prefix = f"{_without_scheme(root)}/"
    return {file.path.removeprefix(prefix): file for file in files}


def cards_among(root: str, files: list[SourceFile]) -> dict[str, SourceFile]:
    """The files that may be a dataset's card, by folder: in the root, or just below it."""
    readmes = _relative(root, [file for file in files if file.path.endswith(f"/{CARD}")])
    return {f.path.rpartition("/")[0]: f for name, f in readmes.items() if name.count("/") < 2}


def is_hidden(path: str) -> bool:
    return any(name.startswith(".") or name in TOOL_FOLDERS for name in path.split("/"))


def report(passed_over: Sequence[str], in_archive: bool = False, warn: bool = True) -> None:
    if passed_over:
        names = some_of(sorted(passed_over))
        how = "unpack the archive and name it" if in_archive else "name it or match it by suffix"
        (log.warning if warn else log.info)("Passed over %s. To read such a file, %s.", names, how)


def divide(
    root: str, files: list[SourceFile], chooser: FileFilter, with_val: bool, may_be_held_out: bool
) -> tuple[list[SourceFile], list[SourceFile]]:
    """An entry's training and validation files. All are for training unless some are held out.

    If `may_be_held_out`, an entry that is just one held-out split is taken to be meant.
    """
    by_name = _relative(root, files)
    if not (chooser.card_splits or any(map(has_held_out_word, by_name))):
        return files, []
    data = [name for name, f in by_name.items() if chooser.kind_of(f) not in ("about", "other")]
    carded = {name: chooser.card_splits.get(by_name[name].path) for name in data}
    splits = defaultdict(list, split_names.named_splits([n for n in data if not carded[n]]))
    for name, split in carded.items():
        if split:
            splits[split].append(name)
    held_out = all_names({split: splits[split] for split in filter(has_held_out_word, splits)})
    if not held_out or (may_be_held_out and any(len(n) == len(data) for n in splits.values())):
        return files, []

    train = [by_name[name] for name in splits["train"] if name not in held_out]
    unnamed = sorted({*data} - all_names(splits))
    settings = [by_name[name] for name in unnamed if suffix_of(name) == "json"]
    if len(settings) < len(unnamed) or not is_beside(settings, train):
        rest = f"others with no split name ({some_of(unnamed)})" if unnamed else "no train split"
        advice = (
            ". To train on some, unpack it and name them"
            if chooser.in_archive
            else ", or give it to --val. To train on some whatever their names, name them"
        )
        raise UsageError(
            f"{one_line(root)} has files named as held-out data ({some_of(sorted(held_out))}) and "
            f"{rest}. Leave out what is not for training with source.exclude{advice} as inputs of "
            "their own."
        )
    names = next((splits[name] for name in VALIDATION_NAMES if with_val and splits[name]), [])
    val = [by_name[name] for name in names]
    left_out = sorted(_relative(root, list({*files} - {*train, *val})))
    log.info(
        "%s has split names, so only its %s read.%s To read other files, %s.",
        one_line(root),
        "train and validation splits are" if val else "train split is",
        f" Left out: {some_of(left_out)}." if left_out else "",
        "unpack the archive" if chooser.in_archive else "name them",
    )
    chooser.passed_over.extend(file.path for file in settings)
    return train, val


class MemberFilter:
    """Chooses the members that would be chosen if the archive were unpacked.

    It judges each as it goes by, since coming back may cost a pass over the archive.
    """

    def __init__(self, archive: SourceFile, settings: SourceSettings, for_benchmarks: bool) -> None:
        self._archive = archive
        self._files: dict[str, SourceFile] = {}  # These two are by path.
        self._kinds: dict[str, Kind] = {}
        self._written: dict[str, str] = {}  # What the archive itself calls each name.
        self._cards: dict[str, str] = {}
        self._links: list[str] = []
        self._filter = FileFilter(
            settings,
            "",
            kind_of=lambda file: self._kinds[file.path],
            in_archive=True,
            for_benchmarks=for_benchmarks,
        )

    def add(self, name: str, size: int, read_start: Callable[[int], bytes] | None) -> str:
        """The member's path, as if it were unpacked. A link has no `read_start`."""
        archive = self._archive
        parts = [part for part in name.split("/") if part not in ("", ".")]
        name = self._unique_name(parts, name.startswith("/"))
        path, shown = f"{archive.path}/{name}", f"{archive.shown}/{one_line(name)}"
        self._files.pop(path, None)  # Unpacking keeps the last member of each name.
        if self._filter.is_excluded_under(archive.path, path):
            return path
        if delta.LOG in parts:
            raise DataError(f"{archive.shown} holds a Delta table. Unpack it, and name the folder.")
        if is_hidden(name):
            return path
        if read_start is None:
            self._links.append(shown)
            return path
        file = SourceFile("", path, shown, size, "", remote=False, settled=True, seekable=False)
        kind = "other" if _CACHED_COPY.search(name) else file_kind(file, read_start)
        if parts[-1:] == [CARD] and len(parts) <= 2:
            self._cards[path.rpartition("/")[0]] = read_start(CARD_BYTES).decode(errors="replace")
        if suffix_of(name) in ARCHIVE_SUFFIXES:
            raise nested_archive(file)
        self._files[path], self._kinds[path] = file, kind
        return path

    def _unique_name(self, parts: list[str], is_absolute: bool) -> str:
        """x, ../x and /x are three files, though none may be named outside the archive."""
        written = "/" * is_absolute + "/".join(parts)
        name = plain = "/".join(part for part in parts if part != "..")
        copies = 1
        while self._written.setdefault(name, written) != written:
            copies += 1
            name = f"{copies}/{plain}"
        return name

    def chosen(self, among: Container[str]) -> Sequence[SourceFile]:
        """Of the members with these paths, in the order in which they were added."""
        if self._links:
            log.warning(
                "Passed over %s. Links in an archive are not followed.", some_of(self._links)
            )
        root, files = self._archive.path, [f for f in self._files.values() if f.path in among]
        files = self._filter.choose(root, self._filter.named_by_cards(files, self._cards))
        if self._filter.for_benchmarks:  # Every split of a benchmark is to be kept out.
            return files
        train = {file.path for file in divide(root, files, self._filter, False, True)[0]}
        if not train:
            log.warning("%s holds no file that can be read.", self._archive.shown)
        return with_text_modes({"train": [file for file in files if file.path in train]})["train"]


def nested_archive(member: SourceFile) -> DataError:
    return DataError(
        f"{member.shown} is an archive inside an archive, which is not read. Leave it out with "
        "source.exclude, or unpack the outer archive and name the inner one."
    )

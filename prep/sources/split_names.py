"""A downloaded dataset's splits, from the names of its files and folders.

The rules are those of `datasets`, and a test compares the two. Calling it would cost every build
seconds, and would let an upgrade of that library change a dataset.
"""

import logging
import re
from collections import defaultdict

from prep.core.errors import UsageError
from prep.core.printable import one_line, some_of
from prep.sources.file import SourceFile
from prep.sources.folders import FileFilter

log = logging.getLogger(__name__)

VALIDATION_NAMES = ("validation", "valid", "val", "dev")

_KEYWORDS = {
    "train": "train|training",
    "validation": "|".join(VALIDATION_NAMES),
    "test": "test|testing|eval|evaluation",
}
_BORDER = r"[-._ 0-9/]"
_SHARDED = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_IN_FOLDER_NAME = rf"(?:^|{_BORDER})(?:%s)(?:{_BORDER}.*)?/"
_IN_FILE_NAME = rf"(?:^|{_BORDER})(?:%s)(?!/){_BORDER}[^/]*$"
_HELD_OUT = re.compile(rf"(?:^|{_BORDER})({_KEYWORDS['validation']}|{_KEYWORDS['test']})(?![a-z])")


def splits_of(paths: list[str]) -> dict[str, list[str]]:
    """The paths in each split, by the first kind of name that any of them has."""
    splits = defaultdict(list)
    for match in filter(None, map(_SHARDED.fullmatch, paths)):
        splits[match[1]].append(match[0])
    for pattern in _IN_FOLDER_NAME, _IN_FILE_NAME:
        if splits:
            break
        for split, keywords in _KEYWORDS.items():
            if found := list(filter(re.compile(pattern % keywords).search, paths)):
                splits[split] = found
    return dict(splits)


def divide(
    root: str, files: list[SourceFile], chooser: FileFilter, with_val: bool
) -> tuple[list[SourceFile], list[SourceFile]]:
    """A folder's training and validation files. All are for training unless some are held out."""
    prefix = (root.partition("://")[2] or root).rstrip("/") + "/"
    by_name = {file.path.removeprefix(prefix): file for file in files}
    if not any(_HELD_OUT.search(name.lower()) for name in by_name):
        return files, []
    kinds = {name: chooser.kind_of(file) for name, file in by_name.items()}
    records = [name for name in by_name if kinds[name] == "records"]
    if chooser.settings.format == "text":
        records = []
    # A book may well have "test" in its title, so text files count only if all have split names.
    data = [name for name in by_name if kinds[name] != "document"]
    splits = splits_of(records or data)
    # The Pile has train/ beside val.jsonl and test.jsonl, where `datasets` finds only the first.
    splits = splits_of(sorted({*(records or data)} - _all_names(splits))) | splits
    named = _all_names(splits)
    held_out = {name for split in splits if _HELD_OUT.search(split) for name in splits[split]}
    one_split = any(len(names) == len(files) for names in splits.values())
    if not held_out or one_split or not (records or len(named) == len(files)):
        _warn_of_likely_splits(root, data)
        return files, []

    train = [name for name in splits.get("train", ()) if name not in held_out]
    unnamed = [name for name in by_name if name not in named]
    train_bytes = sum(by_name[name].size for name in train)
    if train_bytes <= sum(by_name[name].size for name in unnamed if kinds[name] == "records"):
        suffix = min(held_out).rpartition("/")[2].rpartition(".")[2]
        advice = (
            ". To train on them too, unpack the archive and match the files by suffix."
            if chooser.in_archive
            else " or --val. To train on them too, match the files by suffix: "
            f"'{one_line(root)}/**/*.{suffix}'."
        )
        raise UsageError(
            f"{one_line(root)} has files named as held-out data ({some_of(sorted(held_out))}), but "
            "most of the rest is not named as a train split. Leave them out with "
            f"source.exclude{advice}"
        )
    val = next((splits[name] for name in VALIDATION_NAMES if with_val and name in splits), [])
    log.warning(
        "%s has split names, so only its %s read.%s To read other files, %s.",
        one_line(root),
        "train and validation splits are" if val else "train split is",
        f" Left out: {some_of(rest)}." if (rest := sorted(by_name.keys() - {*train, *val})) else "",
        "unpack the archive" if chooser.in_archive else "name them or match them by suffix",
    )
    chooser.passed_over.extend(by_name[name].path for name in unnamed)
    return [by_name[name] for name in train], [by_name[name] for name in val]


def _all_names(splits: dict[str, list[str]]) -> set[str]:
    return {name for names in splits.values() for name in names}


def _warn_of_likely_splits(root: str, names: list[str]) -> None:
    """For names that the rules do not divide, such as Train.csv and Test.csv."""
    as_written = {name.lower(): name for name in names}
    splits = splits_of(list(as_written))
    train = splits.pop("train", [])
    if train and (held_out := _all_names(splits) - {*train}):
        log.warning(
            "Every file in %s is trained on, including %s. If that is held-out data, leave it out "
            "with source.exclude or --val.",
            one_line(root),
            some_of(sorted(as_written[name] for name in held_out)),
        )

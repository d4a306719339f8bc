"""Which split a file belongs to, going by its name or by a dataset's card."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from prep.core.formats import CODE_SUFFIXES, DOCUMENT_SUFFIXES, LINE_SUFFIXES, suffix_of

VALIDATION_NAMES = ("validation", "valid", "val", "dev")
CARD = "README.md"
FRONT_MATTER = re.compile(r"\A\ufeff?\s*---\s*?\n(.*?)^---", re.S | re.M)

Splits = dict[str, list[str]]

_KEYWORDS = {
    "train": "train|training",
    "validation": "|".join(VALIDATION_NAMES),
    "test": "test|testing|eval|evaluation|hold[-_]?out|held[-_]?out",
}
_HELD_OUT_WORDS = f"{_KEYWORDS['validation']}|{_KEYWORDS['test']}"
_BORDER = r"[-._ 0-9/]"
_SHARDED = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_IN_FOLDER_NAME = rf"(?:^|{_BORDER})(?:%s)(?:{_BORDER}.*)?/"
_IN_FILE_NAME = rf"(?:^|{_BORDER})(?:%s)(?!/){_BORDER}[^/]*$"
_HELD_OUT = re.compile(rf"(?:^|{_BORDER})({_HELD_OUT_WORDS})(?![a-z])")
_TRAIN = re.compile(rf"(?:^|{_BORDER})({_KEYWORDS['train']})(?![a-z])")
# Where two words meet with nothing between them, as in reviewsTest.csv and testset.csv.
_JOINT = re.compile(
    r"(?<=[a-z])(?=Train|Test|Valid)|(?<=[Tt]rain)(?=[A-Z][a-z]|set|data)"
    r"|(?<=[Tt]est)(?=[A-Z][a-z]|set|data)|(?<=[Vv]al|[Dd]ev)(?=[Ss]et|[Dd]ata)"
    r"|(?<=[Tt]est)(?=[ABab]\b)"
)
_OTHER_BORDER = re.compile(r"[=()\[\]]")  # As in split=test/ and "reviews (test).csv".
_HELD_OUT_FOLDER = re.compile(r"(^|/)(test|val|valid|validation)/")
_HELD_OUT_FILE = re.compile(r"(^|[/.])(test|val|valid|validation|dev)\.[^/]*$")


def _folded(name: str) -> str:
    return _OTHER_BORDER.sub("_", _JOINT.sub("_", name)).lower()


def has_held_out_word(name: str) -> bool:
    return bool(_HELD_OUT.search(_folded(name)))


def splits_of(paths: Iterable[str]) -> Splits:
    """The paths in each split, by the first kind of name that any of them has.

    For words in lower case the rules are those of `datasets`, and a test compares the two. Calling
    it would cost every build seconds, and would let an upgrade of that library change a dataset.
    """
    splits, folded = defaultdict(list), {path: _folded(path) for path in paths}
    # A name's last word counts only beside the likes of eng.train, since libc-dev is no split.
    if any(re.search(r"\btrain$", name) for name in folded.values()):
        folded = {path: f"{name}." for path, name in folded.items()}
    for path, name in folded.items():
        if match := _SHARDED.fullmatch(name):
            splits[match[1]].append(path)
    for pattern in _IN_FOLDER_NAME, _IN_FILE_NAME:
        if splits:
            break
        for split, keywords in _KEYWORDS.items():
            search = re.compile(pattern % keywords).search
            if found := [path for path, name in folded.items() if search(name)]:
                splits[split] = found
    return dict(splits)


def named_splits(paths: list[str]) -> Splits:
    """Nothing, unless the names hold some of the files out."""
    if not any(map(has_held_out_word, paths)):
        return {}
    splits = splits_of(paths)
    # The Pile has train/ beside val.jsonl and test.jsonl, where `datasets` finds only the first.
    for split, more in splits_of(sorted({*paths} - all_names(splits))).items():
        splits.setdefault(split, more)
    splits = _divided_within_folders(splits)
    held = [_folded(path) for split in filter(has_held_out_word, splits) for path in splits[split]]
    suffixes = set(map(suffix_of, paths))
    if not held or suffixes.isdisjoint(LINE_SUFFIXES | DOCUMENT_SUFFIXES):
        return splits if held else {}

    # Books, pages and programs have such words in their titles, so text needs better evidence.
    all_named = len(all_names(splits)) == len(paths)
    twins = _patterns(held, _HELD_OUT) & _patterns(map(_folded, splits.get("train", ())), _TRAIN)
    in_folders = any(map(_HELD_OUT_FOLDER.search, held)) or any(t.endswith("/") for t in twins)
    if suffixes & CODE_SUFFIXES:
        # A loading script may lie beside folders of documents.
        has_code = not CODE_SUFFIXES.isdisjoint(map(suffix_of, all_names(splits)))
        is_meant = in_folders and (all_named or (bool(twins) and not has_code))
    elif suffixes & DOCUMENT_SUFFIXES:
        is_meant = in_folders or (all_named and bool(twins))
    else:
        is_meant = in_folders or all_named or bool(twins) or any(map(_HELD_OUT_FILE.search, held))
    return splits if is_meant else {}


def _divided_within_folders(splits: Splits) -> Splits:
    """train.csv beside test.csv outranks the name of their folder, such as training_data/."""
    folders: Splits = defaultdict(list)
    for folder, name in map(posixpath.split, splits.get("train", ())):
        folders[folder].append(name)
    for folder, names in folders.items():
        folded = list(map(_folded, names))
        if folder and _patterns(folded, _HELD_OUT) & _patterns(folded, _TRAIN):
            inside = {posixpath.join(folder, name) for name in names}
            splits = {split: sorted({*paths} - inside) for split, paths in splits.items()}
            for split, own in splits_of(names).items():
                splits.setdefault(split, []).extend(posixpath.join(folder, name) for name in own)
    return splits


def _patterns(names: Iterable[str], word: re.Pattern[str]) -> set[str]:
    """Each name with * for the word, up to the end of the folder's or file's name that has it."""
    return {
        name[: found.start(1)] + "*" + "".join(name[found.end() :].partition("/")[:2])
        for name in names
        if (found := word.search(name))
    }


def all_names(splits: Splits) -> set[str]:
    return {name for names in splits.values() for name in names}


def is_all_held_out(paths: list[str]) -> bool:
    splits = named_splits(paths)
    held = {split: splits[split] for split in filter(has_held_out_word, splits)}
    return bool(paths) and len(all_names(held)) == len(paths)


def splits_by_card(card: str, paths: Iterable[str]) -> dict[str, str]:
    """The split of each path that a card names: train, validation or test.

    Nothing, unless it holds some of them out. All of its configs count, and files may be absent,
    since people download parts of a dataset.
    """
    front = FRONT_MATTER.match(card)
    if not (front and "data_files" in front[1]):
        return {}
    import yaml
    from fsspec.utils import glob_translate

    try:
        patterns = [
            (split, re.compile(glob_translate(posixpath.normpath(pattern))))
            for config in yaml.safe_load(front[1])["configs"]
            for split, pattern in _card_patterns(config)
        ]
    except (yaml.YAMLError, TypeError, KeyError, AttributeError, ValueError):
        return {}  # `datasets` could not read it either, so names decide.
    patterns.sort(key=lambda pair: pair[0] == "train")  # Held out, if any config says so.
    found = {path: next((s for s, one in patterns if one.match(path)), "") for path in paths}
    found = {path: split for path, split in found.items() if split}
    return found if {*found.values()} - {"train"} else {}


def _card_patterns(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    files = config.get("data_files")
    if isinstance(files, list) and all(isinstance(entry, dict) for entry in files):
        files = {entry["split"]: entry["path"] for entry in files}
    if not isinstance(files, dict):
        files = {"train": files or ()}
    has_train = any(_TRAIN.search(_folded(name)) for name in files)
    for name, patterns in files.items():
        if name.lower() in VALIDATION_NAMES:
            split = "validation"
        elif has_held_out_word(name) or (has_train and not _TRAIN.search(_folded(name))):
            split = "test"
        else:
            split = "train"
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            yield split, posixpath.join(config.get("data_dir") or "", pattern)

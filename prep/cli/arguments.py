"""What the commands' parsers share, such as the flags that stand for recipe keys."""

import argparse
import contextlib
from typing import TYPE_CHECKING, Any, TypeAlias

from prep.core.formats import RECORD_FORMATS

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Commands = argparse._SubParsersAction

# Flag -> the key it sets, the name of its value, and its help.
_FLAGS = {
    "--source": ("source.copy", "PATH", "read this local file or clone in place of the recipe's"),
    "--val-fraction": ("source.val_fraction", "F", "share held out for validation (0.01)"),
    "--text-field": ("source.text_field", "NAME", "the field that holds the text; may be dotted"),
    "--target-field": ("source.target_field", "NAME", "a second field, to make pairs"),
    "--messages-field": ("source.messages_field", "NAME", "the field that holds a conversation"),
    "--prompt-field": ("source.prompt_field", "A,B", "the fields that hold a prompt, not learned"),
    "--answer-field": ("source.answer_field", "A,B", "the fields that hold its answer"),
    "--keep-fields": ("source.keep_fields", "A,B", "other fields to store, as columns"),
    "--format": ("source.format", "F", f"{', '.join(RECORD_FORMATS)} (detected)"),
    "--text-mode": ("source.text_mode", "MODE", "cut text files by line, paragraph or file"),
    "--separator": ("source.separator", "S", "cut text files at lines that hold only this"),
    "--delimiter": ("source.delimiter", "C", "between the cells of a CSV file (detected)"),
    "--quoting": ("source.quoting", "Q", "in CSV and TSV: double, backslash or none"),
    "--columns": ("source.columns", "A,B", "the column names of a table with no header"),
    "--records": ("source.records", "KEY", "the list in a JSON object that holds the records"),
    "--encoding": ("source.encoding", "E", "of every file that has no BOM (UTF-8)"),
    "--max-record-mb": ("source.max_record_mb", "MB", "the largest record (64)"),
}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def large_count(text: str) -> int:
    """As `positive`, but it may be written as 10e9."""
    with contextlib.suppress(ValueError):
        if (number := float(text)).is_integer() and number > 0:
            return int(number)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0, such as 10e9")


def add_source_flags(parser: argparse.ArgumentParser) -> "argparse._ArgumentGroup":
    group = parser.add_argument_group("settings, which override the recipe")
    for flag, (key, value, description) in _FLAGS.items():
        kind = float if value == "MB" or key.endswith("fraction") else str
        group.add_argument(flag, dest=key, metavar=value, type=kind, help=description)
    group.add_argument(
        "--skip-damaged",
        dest="source.skip_damaged",
        action="store_const",
        const=True,
        help="leave out truncated or corrupt files",
    )
    group.add_argument(
        "--set", metavar="KEY=VALUE", action="append", default=[], help="any key; may be repeated"
    )
    return group


def overrides(args: argparse.Namespace) -> dict[str, Any]:
    """Every flag whose `dest` is a dotted key, and every --set."""
    from prep.recipe.loading import parse_setting

    flags = {key: value for key, value in vars(args).items() if "." in key and value is not None}
    return dict(map(parse_setting, args.set)) | flags

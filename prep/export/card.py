"""The dataset card of a text export: a README.md that `datasets` and the Hub also read."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from prep.dataset import Dataset, Mix
from prep.dataset.columns import column_types
from prep.dataset.manifest import RecordCounts
from prep.export.parquet import split_name
from prep.export.text import text_columns

_MEANINGS = {
    "text": "The cleaned text",
    "target": "The cleaned target, for which `text` is the input",
    "messages": "The conversation",
    "tools": "The tools that it may call",
    "id": "The XXH3-128 hash of the cleaned document",
    "origin": "The file and the place in it that the document came from",
    "copies": "The size of its cluster of duplicates",
    "tokens": "Its length in tokens, markers included",
}


def write(whole: Dataset | Mix, folder: Path) -> None:
    import yaml

    datasets = whole.sources if isinstance(whole, Mix) else {"": whole}
    configs = [
        {
            "config_name": name or "default",
            "data_files": [
                {"split": split, "path": Path(name, f"{split}-*.parquet").as_posix()}
                for split in (split_name(each) for each in dataset if len(dataset[each]))
            ],
        }
        for name, dataset in datasets.items()
    ]
    header = yaml.safe_dump({"tags": ["shardmill"], "configs": configs}, sort_keys=False)
    blocks = [f"---\n{header}---", f"# {whole.name}"]
    blocks.append(f"Version `{whole.version}` of a dataset that was built with shardmill.")
    if isinstance(whole, Mix):
        blocks.append("It is a mix. Each source is a config, which holds each document once.")
        blocks.append(_table(["Source", "Weight in training"], whole.weights.items()))
    for name, dataset in datasets.items():
        blocks += [f"## {name}", *_sections(dataset, "###")] if name else _sections(dataset, "##")
    card = "\n\n".join(blocks) + "\n"
    (folder / "README.md").write_text(card, encoding="utf-8", errors="replace")


def _sections(dataset: Dataset, level: str) -> Iterator[str]:
    # Late, since every command loads this module.
    from prep.recipe.public import public_name
    from prep.versions.history import History

    manifest = dataset.manifest
    yield f"{level} Splits"
    yield _table(
        ["Split", "Documents", "Bytes of text", "Tokens"],
        [(split_name(n), s.documents, s.text_bytes, s.tokens) for n, s in manifest.splits.items()],
    )
    yield f"Tokens are those of `{public_name(manifest.tokenizer.name)}`."
    yield f"{level} Columns"
    types = dict.fromkeys(text_columns(manifest), "JSON" if manifest.masked else "text")
    types |= {"id": "text", "origin": "text"} | column_types(manifest.shards())
    own = {*text_columns(manifest), "id", "origin", "copies", "tokens"}
    yield _table(
        ["Column", "Type", "Meaning"],
        [(f"`{n}`", t, _MEANINGS[n] if n in own else "See the recipe") for n, t in types.items()],
    )
    yield f"{level} Funnel"
    yield _table(["Step", "Documents left", "Dropped"], _funnel(manifest.records))
    yield f"{level} Recipe"
    if recipe := History(dataset.store)[dataset.version].recipe:
        yield "Defaults are left out. Paths and URLs are cut to their last name."
        yield f"```toml\n{recipe}```"
    else:
        yield "It is not recorded for this version. Building the dataset again records it."


def _funnel(records: RecordCounts) -> Iterator[tuple[str, int, str]]:
    def listed(dropped: dict[str, int]) -> str:
        return "; ".join(f"{reason}: {count:,}" for reason, count in dropped.items() if count)

    yield "source", records.read, ""
    for row in records.funnel:
        dropped = {reason: amount["documents"] for reason, amount in row["dropped"].items()}
        yield row["step"], row["documents"], listed(dropped)
    if not records.funnel:
        yield "build", records.kept, listed(dict(records.dropped))


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        texts = (f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in cells)
        return "| " + " | ".join(text.replace("|", "\\|") for text in texts) + " |"

    return "\n".join(map(line, [header, ["---"] * len(header), *rows]))

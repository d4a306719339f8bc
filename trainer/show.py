"""List the documents in one step's batch: `python -m trainer.show RUN --step N`."""

import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from prep.core.errors import UsageError
from prep.dataset.batches import PlacedStages, make_order
from trainer.cli import display_path, run_command
from trainer.config import COUNT, POSITIVE, Parser, local_path
from trainer.run import stores
from trainer.run.datasets import causal_rows, typed_urls
from trainer.run.folder import RUN
from trainer.run.record import Run, read_run
from trainer.run.stages import in_samples


def documents_in(run: Run, step: int) -> Iterator[dict[str, Any]]:
    settings, stage = run.settings, run.stages[run.stage_number(step)]
    sources = causal_rows(stage.datasets, "train", settings.pack, settings.seq_len)
    stages = PlacedStages([in_samples(stage, settings)])
    order = make_order(sources, None, stages, 0, settings.shuffle, settings.shuffle_window or 0)
    samples = order.samples((step - 1) * settings.global_batch, step * settings.global_batch)
    for place, (number, row) in enumerate(samples.T.tolist()):
        dataset, rows = stage.datasets[number], sources[number]
        for document in rows.documents(row):
            yield {
                "row": place,
                "dataset": f"{display_path(dataset.path)}@{dataset.version}",
                "document": document,
                "tokens": len(rows.split[document]),
                "origin": rows.split.origin(document),
            }


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _main(argv))


def _main(argv: Sequence[str] | None) -> int:
    parser = Parser(
        prog="python -m trainer.show", description="List the documents in one step's batch."
    )
    parser.add_argument("run", type=local_path, help="a run's folder")
    parser.add_argument("--step", type=COUNT, required=True, help="as in metrics.jsonl")
    parser.add_argument("--json", action="store_true", help="one JSON object for each document")
    parser.add_argument(
        "--shards", nargs="+", default=[], metavar="URL", help="again, if it holds credentials"
    )
    parser.add_argument("--cache-dir", type=local_path, metavar="DIR", help="as in training")
    parser.add_argument("--cache-gb", type=POSITIVE, metavar="N", help="as in training")
    args = parser.parse_args(argv)

    if not (args.run / RUN).is_file():
        raise UsageError(f"There is no run in {args.run}. Name the folder that was its --out.")
    run = read_run(args.run / RUN)
    if args.step > run.settings.steps:
        raise UsageError(f"The run in {args.run} has steps 1 to {run.settings.steps}.")

    with stores.using(stores.Stores(args.cache_dir, args.cache_gb, typed_urls(args.shards))):
        documents = list(documents_in(run, args.step))
    if args.json:
        print("\n".join(json.dumps(entry, default=vars) for entry in documents))
        return 0
    width = max(len(entry["dataset"]) for entry in documents)
    columns = "{row:>5}  {dataset:<{width}}  {document:>10}  {tokens:>7}  {origin!s}"
    for entry in ({key: key for key in documents[0]}, *documents):
        line = columns.format(**entry, width=width)
        # A file's name could hold escape codes.
        print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Did a change to the data help? `python -m trainer.compare DATASET... --on FILE...`.

Trains the same model for the same number of tokens on each dataset, with several seeds. Scores
every run on the same held-out text, and reports each dataset's difference from the first.
"""

import argparse
import json
import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import trainer.threads  # noqa: F401

# isort: split

from prep.core.errors import UsageError
from prep.core.printable import printable
from trainer import config, hardware
from trainer.cli import run_command
from trainer.comparison import fairness
from trainer.comparison.plan import Data, Flags, plan_arms
from trainer.comparison.report import Outcome, draw
from trainer.comparison.trial import Trial
from trainer.comparison.workers import count_jobs, run_trials
from trainer.evaluation import items
from trainer.evaluation.table import format_table
from trainer.run import stores
from trainer.run.datasets import typed_urls
from trainer.run.folder import write_text
from trainer.run.lock import write_lock

log = logging.getLogger("trainer.compare")  # Run with -m, this module is `__main__`.

TABLE, RESULTS, PICTURE = "results.txt", "results.jsonl", "curves.png"
_NOT_FOR_COMPARISONS = ("shards", "switch_data", "extend", "stop_at", "keep", "push_to_hub")


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _main(argv))


def _main(argv: Sequence[str] | None) -> int:
    args, given, options = _parse(argv)
    first_seed = given.pop("seed", 0)
    seeds = range(first_seed, first_seed + args.seeds)
    device = hardware.select_device(options.device)
    options, jobs = replace(options, device=device.type), count_jobs(device, args.jobs)
    urls = typed_urls([*args.datasets, *args.on])

    with stores.using(stores.Stores(options.cache_dir, options.cache_gb, urls)):
        datasets = [Data.open(typed) for typed in args.datasets]
        # While a version is open, `prep gc` leaves it for the runs that have yet to start.
        _kept_open = [data.named.open_dataset_or_mix() for data in datasets]
        sets = [items.read_eval_set(name, args.limit) for name in args.on]
        out = options.out or Path("runs", f"compare-{datasets[0].named.name}")
        with write_lock(out, extending=True):
            arms = plan_arms(datasets, given, args.allow_different, out, device, options.precision)
            fairness.check_tokenizers(arms, sets)
            unseen = fairness.unseen_items(arms, sets, args.skip_seen, out)
            notes = fairness.caveats(arms, sets)

            # Seed by seed, so that a dataset that cannot be trained on fails early.
            trials = {(arm.folder, seed): Trial(arm, seed) for seed in seeds for arm in arms}
            to_do = [t for t in trials.values() if any(t.scores(on) is None for on in sets)]
            model, tokens = _describe_model(arms[0].settings), f"{arms[0].tokens:,} tokens"
            if new := sum(not trial.is_trained for trial in to_do):
                log.info(f"Runs to do: {new} of {len(trials)}. Each trains {model} for {tokens}.")
            for note in notes if to_do or args.json else ():  # The table has them too.
                log.warning(note)
            if to_do and (caught := run_trials(to_do, options, sets, jobs)):
                log.info("Stopped. The same command resumes the comparison.")
                return 128 + caught

            outcomes = [Outcome(arms, seeds, *each) for each in zip(sets, unseen, strict=True)]
            caption = (
                f"Each figure is the mean of {len(seeds)} runs of {model}, trained for {tokens} "
                f"in {arms[0].settings.steps:,} steps."
            )
            _report(outcomes, [caption, *notes], out, args.json)
    return 0


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, Flags, config.Options]:
    parser = config.Parser(
        prog="python -m trainer.compare",
        usage="%(prog)s DATASET... --on FILE... [flags] [the trainer's flags]",
        description="Train the same model on each dataset, and say which ones beat the first.",
        epilog="Other flags, such as --model, --tokens and --device, go to every run. "
        "--out is the comparison's folder, and --seed the first seed.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "datasets",
        nargs="+",
        type=os.path.expanduser,
        metavar="DATASET",
        help="datasets or mixes, before any flag; the first is the baseline",
    )
    items.add_arguments(parser)
    parser.add_argument(
        "--seeds",
        type=config.number(int, lambda n: n >= 2, "2 or more, which an interval needs"),
        default=3,
        metavar="N",
        help="runs for each dataset (default: 3)",
    )
    parser.add_argument(
        "--skip-seen", action="store_true", help="leave out held-out text that a dataset trains on"
    )
    parser.add_argument(
        "--allow-different",
        nargs="+",
        action="extend",
        default=[],
        choices=("tokenizers", "rows"),
        help="compare datasets that differ in these",
    )
    parser.add_argument(
        "--jobs",
        type=config.COUNT,
        metavar="N",
        help="runs at one time; by default one for each GPU, or for every two CPUs",
    )
    args, rest = parser.parse_known_args(argv)
    given, options = config.parse(rest)
    if len(args.datasets) < 2:
        raise UsageError("Name two or more datasets, before any flag. The first is the baseline.")
    if "epochs" in given:
        raise UsageError("--epochs would give a larger dataset more training. Pass --tokens.")
    for name in _NOT_FOR_COMPARISONS:
        if getattr(options, name):
            raise UsageError(f"{config.flag_name(name)} is for a single run. Leave it out.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError("Start a comparison with python, not torchrun. It uses every GPU itself.")
    return args, given, options


def _describe_model(settings: config.Settings) -> str:
    if settings.model and settings.shape == config.PRESETS[settings.model].shape:
        return f"the {settings.model} model"
    return settings.init_from or f"a model ({settings.shape})"


def _report(outcomes: Sequence[Outcome], notes: Sequence[str], out: Path, as_json: bool) -> None:
    results = [result for outcome in outcomes for result in outcome.results()]
    lines = "".join(json.dumps(result) + "\n" for result in results)
    table = printable("\n".join([format_table(results), "", *notes, ""]))
    write_text(out / RESULTS, lines)
    write_text(out / TABLE, table)
    draw(outcomes, out / PICTURE)
    print(lines if as_json else table, end="")
    log.info(f"The table is in {out / TABLE}, and the curves are in {out / PICTURE}.")


if __name__ == "__main__":
    sys.exit(main())

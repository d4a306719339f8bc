"""Measure models on your own text: `python -m trainer.evaluate RUN... --on FILE...`."""

import json
import sys
from collections.abc import Iterator, Sequence

import trainer.threads  # noqa: F401

# isort: split

from prep.core.errors import UsageError
from trainer.cli import run_command
from trainer.config import COUNT, Parser, local_name
from trainer.evaluation import items
from trainer.evaluation.models import LanguageModel, open_model
from trainer.evaluation.scoring import score, summarize
from trainer.evaluation.table import Result, format_table
from trainer.hardware import select_device
from trainer.run import stores
from trainer.run.datasets import typed_urls


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _main(argv))


def _main(argv: Sequence[str] | None) -> int:
    parser = Parser(
        prog="python -m trainer.evaluate",
        usage="%(prog)s RUN... --on FILE... [flags]",
        description="Bits a byte on held-out text, and accuracy on multiple-choice questions.",
    )
    parser.add_argument(
        "runs",
        nargs="+",
        type=local_name,
        metavar="RUN",
        help="a run's folder, one of its checkpoints, or a Hugging Face model",
    )
    items.add_arguments(parser)
    parser.add_argument(
        "--seq-len",
        type=COUNT,
        metavar="N",
        help="tokens read at once; by default a run's rows, or a model's context up to 2,048",
    )
    parser.add_argument(
        "--allow-lossy", action="store_true", help="accept a tokenizer that drops part of the text"
    )
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), help="by default cuda, if there is one"
    )
    args = parser.parse_args(argv)

    device = select_device(args.device)
    with stores.using(stores.Stores(typed=typed_urls(args.on))):
        sets = [items.read_eval_set(name, args.limit) for name in args.on]
    results: list[Result] = []
    for name in args.runs:
        results += _evaluate(name, open_model(name, device, args.seq_len), sets, args.allow_lossy)
    print("\n".join(map(json.dumps, results)) if args.json else format_table(results))
    return 0


def _evaluate(
    name: str, model: LanguageModel, sets: Sequence[items.EvalSet], allow_lossy: bool
) -> Iterator[Result]:
    for on in sets:
        if not allow_lossy and (loss := model.tokenizer.describe_loss(on)):
            raise UsageError(
                f"The tokenizer of {name} {loss}. To compare models that share this tokenizer, "
                "pass --allow-lossy."
            )
        summary = summarize(score(model, on.items), on.sizes, on)
        yield {"run": name, "on": on.name, **summary, "seq_len": model.seq_len}


if __name__ == "__main__":
    sys.exit(main())

"""Print text from a run's model: `python -m trainer.sample RUN --prompt "Once upon"`."""

import argparse
import itertools
import logging
import sys
from collections.abc import Iterator, Sequence

import trainer.threads  # noqa: F401

# isort: split

import torch

from prep.core.errors import UsageError
from prep.core.printable import printable
from trainer.cli import run_command
from trainer.config import COUNT, NON_NEGATIVE, WHOLE, Parser, local_path
from trainer.hardware import select_device
from trainer.model.base import Model
from trainer.run.record import Run
from trainer.run.tokenizer import chat_template
from trainer.run.weights import find_weights, load_model

log = logging.getLogger(__name__)


@torch.no_grad()
def generate(
    model: Model, prompt: list[int], context: int, vocab_size: int, temperature: float, top_k: int
) -> Iterator[int]:
    """Yield tokens for as long as the caller asks. A temperature of 0 takes the likeliest."""
    window, cache = prompt[-context:], None
    while True:
        unread = window if cache is None else window[-1:]
        logits, cache = model.next_token_logits(
            torch.tensor([unread], device=model.head.device), cache
        )
        # A pretrained model may have more embeddings than its tokenizer has tokens.
        best, tokens = logits[0, :vocab_size].topk(min(top_k, vocab_size))
        pick = (best / temperature).softmax(-1).multinomial(1) if temperature else 0
        window.append(int(tokens[pick]))
        yield window[-1]
        if len(window) > context:
            window, cache = window[-max(1, context // 2) :], None


def add_markers(prompt: list[int], run: Run) -> list[int]:
    """The prompt with BOS and EOS where the training rows had them."""
    tokenizer = run.tokenizer
    bos = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    eos = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    if run.settings.pack == "pairs" and prompt:
        return [*bos, *prompt, *(eos if tokenizer.appends_eos else []), *bos]
    # Without BOS, a document starts after the last one's EOS.
    if ids := [*bos, *prompt] or eos:
        return ids
    raise UsageError("This run's tokenizer has no token to start from. Pass --prompt.")


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _main(argv))


def _main(argv: Sequence[str] | None) -> int:
    parser = Parser(prog="python -m trainer.sample", description="Print text from a run's model.")
    parser.add_argument("run", type=local_path, help="a run's folder, or one of its checkpoints")
    parser.add_argument("--prompt", default="", help="text to continue; by default a new document")
    parser.add_argument("--chat", action="store_true", help="answer the prompt, as the assistant")
    parser.add_argument("--system", metavar="TEXT", help="a system message, for --chat")
    parser.add_argument("--tokens", type=COUNT, default=200, help="most tokens to add (200)")
    parser.add_argument("--temperature", type=NON_NEGATIVE, default=0.8, help="0 is greedy (0.8)")
    parser.add_argument("--top-k", type=COUNT, default=50, help="tokens to choose among (50)")
    parser.add_argument("--seed", type=WHOLE, default=0)
    args = parser.parse_args(argv)

    found = find_weights(args.run)
    if found is None:
        raise UsageError(f"There is no run in {args.run}. Name the folder that was its --out.")
    folder, run = found
    _check_chat_flags(args, has_template=bool(chat_template(folder)))
    model = load_model(folder, run).to(select_device()).eval()
    try:
        from prep.tokenization import chat_prompt, load_codec, prompt_ids

        codec = load_codec(folder)
        asked = chat_prompt(folder, args.prompt, args.system) if args.chat else None
    except ImportError as error:
        raise UsageError(
            f"Sampling needs the tokenizer's library. Install {error.name}."
        ) from error

    tokenizer, prompt = run.tokenizer, prompt_ids(folder, args.prompt)
    ids = asked.ids if asked else add_markers(prompt, run)
    torch.manual_seed(args.seed)
    tokens = generate(
        model, ids, run.settings.seq_len, tokenizer.vocab_size, args.temperature, args.top_k
    )
    text = [] if asked or run.settings.pack == "pairs" else list(prompt)
    stops = asked.stops if asked else [tokenizer.eos_id]
    for token in itertools.islice(tokens, args.tokens):
        if token not in stops:
            text.append(token)
        elif text or asked:
            break
    print(printable(codec.decode(text)))
    return 0


def _check_chat_flags(args: argparse.Namespace, has_template: bool) -> None:
    if args.system is not None and not args.chat:
        raise UsageError("--system is for a conversation. Add --chat.")
    if args.chat and not args.prompt:
        raise UsageError("--chat needs something to answer. Pass --prompt.")
    if args.chat and not has_template:
        raise UsageError(
            f"The model in {args.run} has no chat template. Leave out --chat, or first fine-tune "
            "it on conversations with --init-from."
        )
    if has_template and not args.chat:
        log.info("This model has a chat template. Add --chat to have it answer the prompt.")


if __name__ == "__main__":
    sys.exit(main())

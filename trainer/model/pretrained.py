"""Any causal model that transformers loads, behind the trainer's interface."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from prep.core.errors import UsageError
from prep.dataset import Dataset
from prep.dataset.manifest import TokenizerInfo
from trainer.model.base import Model, Shape

_CACHE_NAMES = ("cache", "past_key_values")  # Newer and older releases of transformers.


class Pretrained(Model):
    def __init__(self, name: str | Path) -> None:
        super().__init__()
        # Most models are published in 16 bits, where small updates would round to nothing.
        self.inner = _load("AutoModelForCausalLM", name, dtype=torch.float32).train()
        self.base_tokenizer = _load("AutoTokenizer", name)
        config = self.inner.config.get_text_config()
        self.context: int | None = getattr(config, "max_position_embeddings", None)
        self.vocab_size, width = self.inner.get_input_embeddings().weight.shape
        # Only the estimates of memory and FLOPs use this, so it need not be exact.
        heads = getattr(config, "num_attention_heads", 1)
        layers = getattr(config, "num_hidden_layers", 1)
        tied = self.head is self.inner.get_input_embeddings().weight
        self.shape = Shape(layers, width, heads, heads, 4 * width, tied)

    @property
    def head(self) -> Tensor:
        weight: Tensor = self.inner.get_output_embeddings().weight
        return weight

    @property
    def expects_bos(self) -> bool:
        """Whether the model's own tokenizer puts BOS before a text."""
        return bool(self.base_tokenizer.encode("a")[:1] == [self.base_tokenizer.bos_token_id])

    def logits(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        # Given positions and no cache, transformers masks attention between documents itself.
        packed = {} if positions is None else {"position_ids": positions}
        logits: Tensor = self.inner(input_ids=ids, use_cache=False, **packed).logits
        return logits

    def next_token_logits(self, ids: Tensor, cache: Any) -> tuple[Tensor, Any]:
        if isinstance(cache, Tensor):  # An architecture with no cache reads its tokens again.
            ids, cache = torch.cat([cache, ids], 1), None
        output = self.inner(input_ids=ids, use_cache=True, **(cache or {}))
        cache = {name: value for name, value in output.items() if name in _CACHE_NAMES}
        return output.logits[:, -1], cache or ids

    def configure(self, *, compile: bool, recompute: bool) -> None:
        if recompute:
            if not self.inner.supports_gradient_checkpointing:
                raise UsageError(f"{self._architecture} does not support --gradient-checkpointing.")
            # Newer releases of transformers have another name for it.
            renamed = getattr(self.inner, "activation_checkpointing_enable", None)
            (renamed or self.inner.gradient_checkpointing_enable)({"use_reentrant": False})
        if compile:
            self.compile(dynamic=False)

    def save(
        self, folder: Path, weights: dict[str, Tensor], tokenizer: TokenizerInfo, seq_len: int
    ) -> None:
        generation = self.inner.generation_config
        base_stops = generation.eos_token_id
        markers = {"bos": tokenizer.bos_id, "eos": tokenizer.eos_id, "pad": tokenizer.pad_id}
        for config in (self.inner.config, generation):
            for marker, token in markers.items():
                if token is not None:
                    setattr(config, f"{marker}_token_id", token)
        # A template may end a turn with another token than the dataset's EOS.
        if (path := folder / "generation_config.json").exists():  # The dataset has a template.
            stops = json.loads(path.read_bytes())["eos_token_id"]
            generation.eos_token_id = _stop_tokens(stops, base_stops)
        elif template := self.base_tokenizer.chat_template:
            _add_chat_template(folder / "tokenizer_config.json", template)
            generation.eos_token_id = _stop_tokens([tokenizer.eos_id], base_stops)
        inner = {name.removeprefix("inner."): weight for name, weight in weights.items()}
        self.inner.save_pretrained(folder, state_dict=inner)

    def check_supports(self, seq_len: int, document_mask: bool) -> None:
        """Refuse what this architecture cannot do."""
        if self.context and 0 < self.context < seq_len:
            raise UsageError(
                f"Rows have {seq_len} tokens, and this model reads at most {self.context}. "
                f"Pass --seq-len {self.context}."
            )
        if not self._same_logits([1, 2, 7, 8], None, watched=slice(0, 2)):
            raise UsageError(
                f"{self._architecture} sees the tokens that it predicts: it is not causal."
            )
        if document_mask and not self._same_logits([7, 8, 3, 4], [0, 1, 0, 1], watched=slice(2, 4)):
            raise UsageError(
                f"{self._architecture} cannot mask attention between documents. Pass "
                "--no-document-mask, or give each document its own row with --pack document."
            )

    def grow_vocabulary(self, vocab_size: int) -> None:
        if vocab_size > self.vocab_size:
            self.inner.resize_token_embeddings(vocab_size)
            self.vocab_size = vocab_size

    @property
    def _architecture(self) -> str:
        return type(self.inner).__name__

    @torch.no_grad()
    def _same_logits(self, ids: list[int], positions: list[int] | None, watched: slice) -> bool:
        """Whether `ids` and [1, 2, 3, 4] give the same logits at the `watched` positions.

        If so, those positions do not attend to the tokens that differ. No config states this.
        """
        self.eval()
        try:
            packed = None if positions is None else torch.tensor([positions] * 2)
            first, second = self.logits(torch.tensor([[1, 2, 3, 4], ids]), packed)[:, watched]
        except TypeError:
            return False
        finally:
            self.train()
        return bool((first - second).abs().max() <= 1e-4 * first.abs().max())


def check_tokenizer(name: str, dataset: Dataset) -> None:
    """Refuse a model whose tokenizer gives an id another meaning. The shards may add tokens."""
    theirs, ours = (
        {id_: token for token, id_ in _load("AutoTokenizer", location).get_vocab().items()}
        for location in (name, dataset.tokenizer_path)
    )
    shared = theirs.keys() & ours.keys()
    differs = min((id_ for id_ in shared if theirs[id_] != ours[id_]), default=None)
    # For a folder with no tokenizer files, transformers makes up a nearly empty one.
    if differs is not None or 2 * len(shared) < len(ours):
        reason = (
            f"it has {len(theirs):,} tokens, and they have {len(ours):,}"
            if differs is None
            else f"id {differs} is {theirs[differs]!r} to it, and {ours[differs]!r} to them"
        )
        raise UsageError(
            f"The tokenizer of {name} does not match the shards in {dataset.path}: {reason}. "
            f"Build them with `--tokenizer {name}`."
        )


def _add_chat_template(config_path: Path, template: str | dict[str, str]) -> None:
    """The saved tokenizer is the dataset's, which lacks the base model's template."""
    named = template if isinstance(template, dict) else {}
    saved = [{"name": name, "template": text} for name, text in named.items()] or template
    config = {"chat_template": saved} | json.loads(config_path.read_bytes())
    config_path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _stop_tokens(own: list[int | None], others: int | list[int] | None) -> int | list[int] | None:
    """`own` and `others` in the form of `eos_token_id`: one id, or a list of several."""
    given = [*own, *(others if isinstance(others, list) else [others])]
    tokens = [token for token in dict.fromkeys(given) if token is not None]
    return tokens if len(tokens) > 1 else next(iter(tokens), None)


def _load(auto_class: str, name: str | Path, **options: Any) -> Any:
    try:
        import transformers
    except ImportError:
        raise UsageError(
            f"{name} is not one of this trainer's own models, so it needs transformers. "
            "Check the path, or install shardmill with its `hf` extra."
        ) from None
    transformers.logging.disable_progress_bar()
    try:
        loader = getattr(transformers, auto_class)
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise UsageError(
            f"Cannot load {name} as a run, or as a Hugging Face causal model with its tokenizer: "
            f"{str(error).strip().splitlines()[0]}"
        ) from error

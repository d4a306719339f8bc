"""The kind of `Documents` that holds conversations.

Each text in a conversation's messages is a segment, so steps such as `pii` rewrite them as they do
any text. A conversation becomes one sequence of ids, once steps/chat.py has run its template.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from prep.core.documents import Documents
from prep.core.ragged import Mask, Texts

Message = dict[str, Any]
Slot = tuple[Any, str | int]  # A dict or list, and the key or index of a text in it.

UNPRINTABLE = "the chat template"  # How the reason starts if a template makes a record bad.
REASONING = ("reasoning_content", "thinking", "reasoning", "thought")  # Keys of a message.
# Other keys that hold something said, for the few templates that know them.
OTHER_PARTS = ("tool_plan", "function_calls", "functions", "tool_responses")
# The keys by which files say whether a turn is learned. torchtune's "masked" says the opposite.
SWITCHES = (
    *("weight", "loss", "loss_mask", "loss_weight", "step_loss_mask"),
    *("train", "training", "trainable"),
)
ON, OFF = (1, "1", "1.0", "true", "True"), (0, "0", "0.0", "false", "False")


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None
    slots: list[Slot]  # Where each of the document's segments belongs in the messages.
    instructions: int  # How many of those, at the start, are from system messages.
    variables: dict[str, Any] | None = None  # For the template, over the recipe's.


def text_of(message: Message) -> str:
    """Its content, which may be a list of parts."""
    content = message.get("content") or ""
    if type(content) is str:
        return content
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content if isinstance(part, dict))
    return str(content)


def function_of(call_or_tool: dict[str, Any]) -> dict[str, Any]:
    """The object that has its name. OpenAI's form puts that under "function"."""
    inner = call_or_tool.get("function")
    return inner if isinstance(inner, dict) else call_or_tool


def is_learned(answer: Message) -> bool:
    """Not if it is switched off, nor if it is blank, which would teach a model to say nothing."""
    if len(answer) > 2 and (
        answer.get("masked") in ON or any(answer.get(key) in OFF for key in SWITCHES)
    ):
        return False
    return bool(text_of(answer).strip() or answer.get("tool_calls") or answer.get("function_calls"))


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {map_strings(k, change): map_strings(v, change) for k, v in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


@dataclass(frozen=True, eq=False, kw_only=True)
class Conversations(Documents):
    conversations: NDArray[np.object_]  # Their texts are as read, until `current` is called.

    rewritable = False
    _arrays = (*Documents._arrays, "conversations")

    def current(self) -> Iterator[Conversation]:
        """With their texts as the steps have left them."""
        segments = map(bytes.decode, self.segments)
        for conversation in self.conversations:
            for holder, key in conversation.slots:
                holder[key] = next(segments)
            yield conversation

    @cached_property
    def texts(self) -> Texts:
        """What is said. A system prompt would make all the chats that share it look alike."""
        segments = iter(self.segments)
        return Texts.of(
            b"\n\n".join(islice(segments, each.instructions, len(each.slots)))
            for each in self.conversations
        )

    def instructions(self) -> Iterator[tuple[int, bytes]]:
        """The system prompt and the tools, under which the same words are another example."""
        for row, each in enumerate(self.conversations):
            if each.instructions or each.tools:
                prompt = [
                    self.segments[self.first_segments[row] + n] for n in range(each.instructions)
                ]
                yield row, msgspec.json.encode([prompt, each.tools or None], order="sorted")

    def with_texts(self, texts: Texts) -> Self:
        raise TypeError("one text cannot be put back into a conversation's messages")

    def with_rest_rewritten(self, change: Callable[[bytes], bytes]) -> Self:
        def rewritten(value: Any) -> Any:
            return map_strings(value, lambda text: change(text.encode()).decode())

        for conversation in self.conversations:
            conversation.tools = rewritten(conversation.tools)
            conversation.variables = rewritten(conversation.variables)
            for message in conversation.messages:
                if "name" in message:
                    message["name"] = rewritten(message["name"])
        return self

    def identities(self) -> Iterator[bytes]:
        # Not the template's text, so that another template keeps the splits and the exclusions.
        encode = msgspec.json.Encoder(order="sorted").encode
        return (encode([each.messages, each.tools]) for each in self.current())

    def are_empty(self, blank: Mask, after_last_step: bool) -> Mask:
        """One blank message does not make a conversation empty."""
        empty: Mask = self.sum_by_document(~blank) == 0
        return empty

    def shown(self, row: int) -> list[str]:
        return ["\n".join(map(_as_line, self.conversations[row].messages))]


def _as_line(message: Message) -> str:
    calls = message.get("tool_calls")
    parts = [text_of(message), calls and json.dumps(calls, ensure_ascii=False)]
    return " ".join([f"{message['role']}:", *filter(None, parts)])

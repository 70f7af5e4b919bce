"""A tokenizer in front of a model, so that clients send text. The server needs only `tokenizers`."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence

import numpy as np

from ..core.aliases import Raw
from ..core.errors import InputError
from ..core.program import Method

#: The name of the input that clients give.
INPUT = "text"
#: Where a model for generation has its tokenizer, with the chat template.
FOLDER = "tokenizer"
#: For each input of the model, where a tokenizer's result has it.
_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
#: Padding is checked on these.
SENTENCES = (
    "Hello.",
    "A cat sat on the mat.",
    "The last train leaves the station at ten, if it is not late.",
)


def _library(name: str) -> Raw:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"A tokenizer needs a package: pip install {name}") from None


def from_pretrained(name: str | os.PathLike[str]) -> Raw:
    try:
        return _library("transformers").AutoTokenizer.from_pretrained(os.path.expanduser(name))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the tokenizer {name}: {str(error).partition(chr(10))[0]}") from None


def read_tokenizer(given: Raw) -> tuple[str, int]:
    """From one of Transformers, or its name: the text of `tokenizer.json`, and its padding token."""
    tokenizer = from_pretrained(given) if isinstance(given, (str, os.PathLike)) else given
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(
            f"tokenizer= takes a fast tokenizer of Transformers or its name, not a "
            f"{type(tokenizer).__name__}."
        )
    return tokenizer.backend_tokenizer.to_str(), tokenizer.pad_token_id or 0


class Tokenizer:
    def __init__(self, description: str, method: Method) -> None:
        self._ports = method.arguments
        if any(port.name not in _FIELDS or len(port.shape) != 2 for port in self._ports):
            names = [port.name for port in self._ports]
            raise InputError(
                f"A tokenizer gives {list(_FIELDS)}, as rows of tokens, and the model takes {names}."
            )
        if not isinstance(self._ports[0].shape[1], str):
            raise InputError("Texts differ in length, so convert the model with a range for that, from 1 up.")
        self._tokenizer = _library("tokenizers").Tokenizer.from_str(description)
        # A text that is too long gets an error, and not the answer to its beginning.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, texts: Sequence[str], fills: dict[str, float] | None = None) -> dict[str, np.ndarray]:
        """One row for each text. Those that are shorter than the longest are padded with `fills`."""
        rows = self._tokenizer.encode_batch(list(texts))
        longest = max(map(len, rows))
        if not fills and any(len(row) < longest for row in rows):
            raise InputError("This model is served without padding, so send one text in each request.")
        return {
            port.name: np.array(
                [
                    getattr(row, _FIELDS[port.name])
                    + [(fills or {}).get(port.name, 0)] * (longest - len(row))
                    for row in rows
                ],
                port.dtype,
            )
            for port in self._ports
        }

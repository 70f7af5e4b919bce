"""`serving.json`: what export tells our Triton backend, where the saved model is not all."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from ..runtime.serialization import atomic_io

_NAME, _TOKENIZER = "serving.json", "tokenizer.json"


@dataclasses.dataclass(frozen=True)
class Settings:
    #: The value that each padded input is filled with.
    pad: dict[str, float] = dataclasses.field(default_factory=dict)
    #: Whether the engines are built when the server loads the model.
    builds: bool = False
    #: The text of `tokenizer.json`.
    tokenizer: str = ""

    def write(self, folder: Path) -> None:
        atomic_io.write(folder / _NAME, json.dumps({"pad": self.pad, "builds": self.builds}).encode())
        if self.tokenizer:
            atomic_io.write(folder / _TOKENIZER, self.tokenizer.encode())

    @classmethod
    def read(cls, folder: Path) -> Settings:
        fields = json.loads((folder / _NAME).read_bytes()) if (folder / _NAME).exists() else {}
        tokenizer = (folder / _TOKENIZER).read_text("utf-8") if (folder / _TOKENIZER).exists() else ""
        return cls(**fields, tokenizer=tokenizer)

"""The model that Triton's Python backend runs for generation. Only the server can import this.

Triton gives a request back to us for as long as we ask it to. Each time that it gives us any, all rows get
one more token, and those requests get the text that they have not had. Of a client that has left we hear
nothing more, so a row that stays away is taken out of the batch. Should it return, it joins again where it
was.
"""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton

from ..core.aliases import Raw
from ..core.errors import ConversionError, InputError
from ..runtime.serialization import store
from ..runtime.torch import cuda_torch
from ..runtime.torch.generation.running_batch import Completion, RunningBatch
from ..runtime.torch.opening import read_program, stand_in
from . import generation_config, text
from .first_load import built_for
from .settings import Settings

#: A row leaves the batch after missing so many turns, and is forgotten after so many.
_AWAY, _GONE = 4, 10_000


@dataclasses.dataclass
class _Client:
    row: Completion
    streams: bool
    #: How many characters it has had, and the last turn in which its request came.
    sent: int = 0
    turn: int = 0


class GeneratingModel:
    def initialize(self, args: dict[str, str]) -> None:
        folder, self._device = (
            Path(args["model_repository"], args["model_version"]),
            int(args["model_instance_device_id"]),
        )
        built = built_for(folder, self._device) if Settings.read(folder).builds else folder
        with store.opened(built) as saved:
            program = read_program(saved)
        store.check_version(program, built)
        self._most = generation_config.most_rows(program)[0]
        self._tokenizer = text.from_pretrained(folder / text.FOLDER)
        with cuda_torch.cuda.device(self._device):
            self._model = stand_in(program, max_contexts=1)
            self._batch = RunningBatch(decoding := self._model.decoding())
            self._longest = decoding.layout.max_tokens
            self._batch.join(
                Completion(self._model.host(), [0], 2, 0)
            )  # An unusable engine should fail the start.
        self._clients: dict[Raw, _Client] = {}
        self._turn = 0

    def execute(self, requests: list[triton.InferenceRequest]) -> None:
        self._turn += 1
        for request in requests:
            if client := self._clients.get(request.correlation_id()):
                client.turn = self._turn
        with cuda_torch.cuda.device(self._device):
            self._batch.leave([each.row for each in self._clients.values() if self._turn - each.turn > _AWAY])
            self._clients = {key: c for key, c in self._clients.items() if self._turn - c.turn < _GONE}
            failure = self._step()
            for request in requests:
                self._serve(request, failure)

    def finalize(self) -> None:
        self._model.close()

    def _step(self) -> ConversionError | None:
        """After a failure the cache is lost. Each row then joins again, which shows the one at fault."""
        try:
            self._batch.step()
        except ConversionError as error:
            self._batch = RunningBatch(self._model.decoding())
            return None if isinstance(error, InputError) else error
        return None

    def _serve(self, request: triton.InferenceRequest, failure: ConversionError | None) -> None:
        key, sender = request.correlation_id(), request.get_response_sender()
        try:
            if failure:
                raise failure
            if request.is_cancelled():
                raise InputError("The request was cancelled.")
            if request.flags() & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START or key not in self._clients:
                self._forget(key)
                self._clients[key] = self._new_client(request)
            response = self._respond(client := self._clients[key])
        except ConversionError as error:
            self._forget(key)
            code = (
                triton.TritonError.INVALID_ARG
                if isinstance(error, InputError)
                else triton.TritonError.INTERNAL
            )
            response = triton.InferenceResponse(error=triton.TritonError(str(error), code))
            sender.send(response, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
            return
        if client.row.finished:
            self._forget(key)
            sender.send(response, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        else:
            if response:
                sender.send(response)
            request.set_release_flags(triton.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)

    def _forget(self, key: Raw) -> None:
        if client := self._clients.pop(key, None):
            self._batch.leave([client.row])

    def _new_client(self, request: triton.InferenceRequest) -> _Client:
        given = {tensor.name(): tensor.as_numpy().ravel().tolist() for tensor in request.inputs()}
        if any(len(values) != 1 for values in given.values()):
            raise InputError("Send one prompt in each request.")
        values = {name: value for name, (value,) in given.items()}
        prompt, streams, seed = self._prompt(values), values.pop("stream", False), values.pop("seed", None)
        if (temperature := values.pop("temperature", None)) is not None:
            values |= {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        values["max_new_tokens"] = values.pop("max_tokens", None)
        return _Client(
            Completion(self._model.host(), prompt, self._longest, seed, **values), streams, turn=self._turn
        )

    def _prompt(self, values: dict[str, Raw]) -> list[int]:
        plain, messages = values.pop("text_input", None), values.pop("messages", None)
        if (plain is None) == (messages is None):
            raise InputError("Give either text_input, or messages as JSON text.")
        try:
            if messages is None:
                return self._tokenizer(plain.decode())["input_ids"]
            chat = self._tokenizer.apply_chat_template(
                json.loads(messages), add_generation_prompt=True, return_dict=True
            )
            return [int(token) for token in chat["input_ids"]]
        except Exception as error:  # A template raises what it likes.
            raise InputError(f"The prompt cannot be read: {error}") from None

    def _respond(self, client: _Client) -> triton.InferenceResponse | None:
        row = client.row
        if not row.finished and row not in self._batch.rows:
            away = [c for c in self._clients.values() if c.row in self._batch.rows and c.turn < self._turn]
            if len(self._batch.rows) >= self._most and away:
                self._batch.leave([min(away, key=lambda each: each.turn).row])
            if len(self._batch.rows) < self._most:
                self._batch.join(row)
        if row.finished == "error":
            raise ConversionError("The model's logits are not finite.")
        if not (client.streams or row.finished):
            return None
        whole = self._tokenizer.decode(
            row.tokens[row.prompt_length :], skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        whole = whole if row.finished else whole.rstrip("\ufffd")  # a character whose other bytes will follow
        new, client.sent = whole[client.sent :], max(len(whole), client.sent)
        if not (new or row.finished):
            return None
        texts = zip(generation_config.OUTPUTS, (new, row.finished))
        return triton.InferenceResponse(
            [triton.Tensor(n, np.array([[t.encode()]], object)) for n, t in texts]
        )

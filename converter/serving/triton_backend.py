"""The model that Triton's Python backend runs. Only the server can import this."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton

from .. import runtime
from ..core.errors import ConversionError, InputError
from . import text
from .first_load import built_for
from .padding import Arrays, Joiner
from .settings import Settings


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self._batching = config.get("max_batch_size", 0) > 0
        sequences = config.get("sequence_batching")
        #: Triton drops an idle sequence without a word, so only as many are kept as it can have open.
        self._most = sequences and sequences.get("oldest", {}).get("max_candidate_sequences", 1)
        self._sequences: dict[int | str, runtime.Runner] = {}
        graphs = config.get("parameters", {}).get("cuda_graphs", {}).get("string_value", "")
        folder = Path(args["model_repository"], args["model_version"])
        self._settings, device = Settings.read(folder), int(args["model_instance_device_id"])
        self._model = runtime.load(
            built_for(folder, device) if self._settings.builds else folder,
            device=device,
            cuda_graphs=graphs.lower() in ("true", "yes", "1"),
            max_contexts=1,  # Triton gives an instance one batch at a time.
        )
        self._padding = Joiner(self._model.method, self._settings.pad)
        self._tokenizer = self._settings.tokenizer and text.Tokenizer(
            self._settings.tokenizer, self._model.method
        )

    def execute(self, requests: list[triton.InferenceRequest]) -> list[triton.InferenceResponse]:
        """One response for each request, in order. A request that fails does not fail the others."""
        if self._batching and len(requests) > 1:
            try:
                calls = list(map(self._read, requests))
                return list(map(self._respond, self._padding.run_together(self._model.run, calls)))
            except ConversionError:
                pass  # Find out which of them is at fault.
        return list(map(self._run_alone, requests))

    def finalize(self) -> None:
        self._sequences.clear()
        self._model.close()

    def _read(self, request: triton.InferenceRequest) -> Arrays:
        if self._tokenizer:
            given = triton.get_input_tensor_by_name(request, text.INPUT).as_numpy().ravel()
            try:
                return self._tokenizer.encode([each.decode() for each in given], self._settings.pad)
            except UnicodeDecodeError as error:
                raise InputError(f"The text is not UTF-8: {error}.") from None
        arrays = {}
        for binding in self._model.inputs:
            array = triton.get_input_tensor_by_name(request, binding.name).as_numpy()
            # A scalar travels with the shape [1]. The memory is the server's, and the model may write to it.
            arrays[binding.name] = np.require(array if binding.shape else array.reshape(()), requirements="W")
        return arrays

    def _stream_of(self, request: triton.InferenceRequest) -> runtime.Runner:
        key, flags = request.correlation_id(), request.flags()
        stream = self._sequences.pop(key, None)
        if flags & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
            stream = self._model.fork()
        if stream is None:
            raise InputError(f"The sequence {key!r} is not open. Send a request with sequence_start first.")
        if not flags & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
            self._sequences[key] = stream
        if len(self._sequences) > 2 * self._most:
            del self._sequences[next(iter(self._sequences))]
        return stream

    def _run_alone(self, request: triton.InferenceRequest) -> triton.InferenceResponse:
        try:
            return self._respond(
                (self._stream_of(request) if self._most else self._model).run(self._read(request))
            )
        except ConversionError as error:
            code = (
                triton.TritonError.INVALID_ARG
                if isinstance(error, InputError)
                else triton.TritonError.INTERNAL
            )
            return triton.InferenceResponse(error=triton.TritonError(str(error), code))

    @staticmethod
    def _respond(outputs: Arrays) -> triton.InferenceResponse:
        return triton.InferenceResponse(
            [triton.Tensor(name, np.ascontiguousarray(a)) for name, a in outputs.items()]
        )

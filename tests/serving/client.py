"""Triton's own client and protobuf. Run as a script, by the Python that `install-triton.sh` set up.

client.py config FILE...                 prints the configs as JSON
client.py PROTOCOL URL MODEL FOLDER      sends each FOLDER/*.in.npz from its own client, all at once
client.py sequences PROTOCOL URL ...     sends them in order; each has "sequence": its id, start and end
"""

import importlib
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tritonclient.utils import InferenceServerException, np_to_triton_dtype


def parse_configs(paths):
    from google.protobuf import json_format, text_format
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    configs = [text_format.Parse(Path(path).read_text(), ModelConfig()) for path in paths]
    print(json.dumps([json_format.MessageToDict(c, preserving_proto_field_name=True) for c in configs]))


def send_all(protocol, url, model, folder):
    api = importlib.import_module(f"tritonclient.{protocol}")
    paths = list(Path(folder).glob("*.in.npz"))
    together = threading.Barrier(len(paths), timeout=60)

    def send(path):
        inputs = []
        for name, array in np.load(path).items():
            array = array.astype(object) if array.dtype.kind == "S" else array
            inputs.append(api.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
            inputs[-1].set_data_from_numpy(array)
        with api.InferenceServerClient(url) as client:
            names = client.get_model_metadata(model, **({"as_json": True} if protocol == "grpc" else {}))
            together.wait()
            try:
                result = client.infer(model, inputs)
                outputs = {output["name"]: result.as_numpy(output["name"]) for output in names["outputs"]}
            except InferenceServerException as error:
                outputs = {"error": np.array(str(error))}
        np.savez(str(path).replace(".in.npz", ".out.npz"), **outputs)

    with ThreadPoolExecutor(len(paths)) as threads:
        list(threads.map(send, paths))


def send_sequences(protocol, url, model, folder):
    api = importlib.import_module(f"tritonclient.{protocol}")
    with api.InferenceServerClient(url) as client:
        for path in sorted(Path(folder).glob("*.in.npz"), key=lambda path: int(path.name.partition(".")[0])):
            call = dict(np.load(path))
            sequence, start, end = call.pop("sequence").tolist()
            inputs = [api.InferInput(n, a.shape, np_to_triton_dtype(a.dtype)) for n, a in call.items()]
            for given, array in zip(inputs, call.values()):
                given.set_data_from_numpy(array)
            flags = {"sequence_id": sequence, "sequence_start": bool(start), "sequence_end": bool(end)}
            result = client.infer(model, inputs, **flags)
            np.savez(str(path).replace(".in.npz", ".out.npz"), output=result.as_numpy("output"))


if __name__ == "__main__":
    if sys.argv[1] == "config":
        parse_configs(sys.argv[2:])
    elif sys.argv[1] == "sequences":
        send_sequences(*sys.argv[2:])
    else:
        send_all(*sys.argv[1:])

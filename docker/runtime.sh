#!/usr/bin/env bash
# Installs this package without torch, for building and serving, into the Python that is on the path.
#
#     docker/runtime.sh CHECKOUT TENSORRT_REQUIREMENT
set -euo pipefail

checkout=${1:?usage: runtime.sh CHECKOUT TENSORRT_REQUIREMENT}
python3 -m pip install --no-cache-dir "${2:?name a TensorRT package}" \
    cuda-bindings ml_dtypes numpy pillow safetensors tokenizers tqdm
python3 -m pip install --no-cache-dir --no-deps "$checkout"

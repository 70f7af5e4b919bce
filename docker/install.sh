#!/usr/bin/env bash
# Installs packages into a virtual environment, which it makes if need be.
#
#     docker/install.sh FOLDER REQUIREMENT...
set -euo pipefail

folder=${1:?usage: install.sh FOLDER REQUIREMENT...}
shift
if [ ! -x "$folder/bin/pip" ]; then
    python3 -m venv "$folder"
fi

# A build has no driver, so pycuda links against the toolkit's stub of it.
export LIBRARY_PATH="${CUDA_HOME:-/usr/local/cuda}/lib64/stubs${LIBRARY_PATH:+:$LIBRARY_PATH}"
"$folder/bin/pip" install --no-cache-dir "$@"

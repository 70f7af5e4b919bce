#!/usr/bin/env bash
# Installs this package into .venv on a Jetson that has JetPack 6.1 or later, whose TensorRT it uses.
set -euo pipefail
cd "$(dirname "$0")"

if ! python3 -c 'import tensorrt'; then
    echo "This Python has no TensorRT. Install JetPack's: sudo apt install nvidia-jetpack python3-venv" >&2
    exit 1
fi
python3 -m venv --system-site-packages .venv
.venv/bin/pip install --upgrade pip

if python3 -c 'import sys; sys.exit(sys.version_info[:2] != (3, 10))'; then
    # JetPack 6, with Python 3.10 and CUDA 12.6. torch from PyPI would install, and find the driver too old.
    .venv/bin/pip install --no-deps --index-url https://pypi.jetson-ai-lab.io/jp6/cu126 \
        torch==2.11.0 torchvision==0.26.0
    # That torch loads cuDSS, which JetPack lacks. Its dependencies would shadow JetPack's cuBLAS.
    .venv/bin/pip install --no-deps nvidia-cudss-cu12==0.7.1.6 'numpy<2'
    ln -sf ../../nvidia/cu12/lib/libcudss.so.0 .venv/lib/python3.10/site-packages/torch/lib/
elif grep -q tegra234 /proc/device-tree/compatible; then
    # An Orin on JetPack 7. torch from PyPI is built for CUDA 13.0, and has no kernels for it.
    .venv/bin/pip install --index-url https://download.pytorch.org/whl/cu132 torch torchvision
fi
.venv/bin/pip install --editable ".[vision]"

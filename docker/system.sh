#!/usr/bin/env bash
# Installs Python, and the compiler that pycuda and torch.compile need, on Ubuntu or Debian.
set -euo pipefail

export DEBIAN_FRONTEND=noninteractive
apt-get update
apt-get install --yes --no-install-recommends ca-certificates g++ python3 python3-dev python3-venv
apt-get clean

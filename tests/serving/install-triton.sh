#!/usr/bin/env bash
# Installs the real Triton Inference Server for tests/serving, which are skipped without it.
#
#     tests/serving/install-triton.sh [PYTHON]
#
# PYTHON is the interpreter that runs the tests. The server needs NumPy 1 and its client an older protobuf,
# so they get an environment of their own, inside PYTHON's, which finds every other package in PYTHON's.
set -euo pipefail

python=${1:-python3}
home=$("$python" -c 'import sys; print(sys.prefix)')/triton-server
if [ -e "$home/ready" ]; then
    exit 0
fi

"$python" -m venv --clear "$home"
"$home/bin/pip" install --quiet --no-compile 'numpy<2' 'tritonclient[grpc,http]~=2.50'
"$home/bin/pip" install --quiet --no-compile --no-deps nvidia-pytriton==0.7.0

site='import sysconfig; print(sysconfig.get_path("purelib"))'
packages=$("$home/bin/python" -c "$site")
"$python" -c 'import sysconfig; print("import site; site.addsitedir(%r)" % sysconfig.get_path("purelib"))' \
    >"$packages/tests.pth"

# The wheel has a stub for each version of Python, and leaves the choice to its own launcher.
version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
server=$packages/pytriton/tritonserver
cp "$server/python_backend_stubs/$version/triton_python_backend_stub" "$server/backends/python/"
ln -s "$server" "$home/server"
touch "$home/ready"

# Standard TensorRT, pycuda and this package. By default it runs the benchmarks:
#
#     docker build --tag trt-converter .
#     docker run --gpus all --volume "$PWD/results:/results" trt-converter
#
# The target `runtime` is small and has no torch. It builds portable models and runs saved ones:
#
#     docker build --target runtime --tag trt-converter-runtime .
#     docker run --gpus all --volume "$PWD/out:/out" trt-converter-runtime to-trt build /out
#
# pycuda compiles against the CUDA toolkit, hence the `devel` image. CUDA 13.0 is what torch and TensorRT
# need, and the image of a later one asks for a newer driver than 580.
ARG BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04
ARG RUNTIME_BASE=python:3.12-slim
ARG TENSORRT="tensorrt-cu13>=10.13,<12"

# The packages go into the image's own Python, which is the one that Triton's Python backend uses.
FROM ${RUNTIME_BASE} AS runtime
ARG TENSORRT
COPY setup.py pyproject.toml /opt/source/
COPY converter /opt/source/converter
COPY plugins /opt/source/plugins
COPY docker/runtime.sh /opt/docker/
RUN bash /opt/docker/runtime.sh /opt/source "${TENSORRT}"
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TRT_CONVERTER_BUILD_CACHE=/builds
CMD ["to-trt", "--help"]

FROM ${BASE}

COPY docker/system.sh docker/install.sh /opt/docker/
RUN bash /opt/docker/system.sh

# These take longest, so they come before the source and a change to it does not repeat them.
ARG TENSORRT
RUN bash /opt/docker/install.sh /opt/venv "${TENSORRT}" pycuda torch torchvision

# The benchmarks and their models are in the checkout, not in the package.
WORKDIR /opt/trt-converter
COPY . .
RUN bash /opt/docker/install.sh /opt/venv ".[pycuda,test]"

# Caches go under /tmp, so that the image also works with `--user`.
ENV PATH=/opt/venv/bin:${PATH} \
    PYTHONUNBUFFERED=1 \
    HOME=/tmp \
    USER=trt-converter
CMD ["python", "-m", "benchmarks", "--output", "/results"]

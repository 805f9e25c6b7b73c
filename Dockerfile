# docker build --target cuda|thor|spark|gfx942|gfx950|cpu -t nibble .
# docs/containers.md has the line that runs each. configs/gpus.json says what each carries.

ARG BASE_IMAGE=ubuntu:24.04
ARG ROCM_IMAGE=rocm/pytorch:rocm7.14_ubuntu24.04_py3.12_pytorch_release_2.11.0

# torch's wheels bring CUDA 13 and Triton's bring its assembler, so no CUDA base is needed.
FROM ${BASE_IMAGE} AS base
# Triton compiles its launcher at run time. The archive keeps no old versions to pin.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates gcc libc6-dev python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
COPY constraints.txt /opt/constraints.txt
# The caches are where `docker run` lines written for vLLM mount them, and open to any --user.
RUN chmod 711 /root && install -d -m 1777 /root/.cache
ENV NIBBLE_HOST=0.0.0.0 \
    XDG_CACHE_HOME=/root/.cache \
    HF_HOME=/root/.cache/huggingface \
    TRITON_CACHE_DIR=/root/.cache/triton
VOLUME /root/.cache
EXPOSE 8000
# The first start downloads the model. A success within the start period counts at once.
HEALTHCHECK --interval=15s --timeout=15s --start-period=2h \
    CMD ["python3", "-P", "-m", "nibble.server.cli.healthcheck"]
ENTRYPOINT ["nibble", "serve"]


FROM base AS cpu
ARG CPU_TORCH_INDEX=https://download.pytorch.org/whl/cpu
# hadolint ignore=DL3013
RUN pip install --no-cache-dir -c /opt/constraints.txt --index-url "$CPU_TORCH_INDEX" torch
COPY . /opt/nibble
RUN pip install --no-cache-dir -c /opt/constraints.txt /opt/nibble


FROM base AS nvidia
# torch has a layer of its own, so that a change to Nibble does not download it again.
RUN pip install --no-cache-dir -r /opt/constraints.txt
COPY . /opt/nibble
RUN pip install --no-cache-dir -c /opt/constraints.txt /opt/nibble
# These ask NVIDIA's runtime for the driver.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility


FROM nvidia AS thor
RUN test "$(uname -m)" = aarch64 \
    || { echo "Build this target on the device, or with --platform linux/arm64." >&2; exit 1; }


# The Triton that torch pins has no block-scaled FP4 for sm_121. The pin serves torch.compile,
# which Nibble does not use.
FROM thor AS spark
ARG SPARK_TRITON=3.9.0
RUN pip install --no-cache-dir --no-deps "triton==$SPARK_TRITON"


# It repeats the settings of `base`, since a stage has one parent.
FROM ${ROCM_IMAGE} AS rocm
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates gcc g++ git libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
# PyPI's torch and Triton are CUDA builds: hold every later install to the base's own.
ARG ROCM_TRITON=3.7.1
RUN pip list --format=freeze > /opt/installed.txt \
    && grep -iE '^(torch|triton)==' /opt/installed.txt > /opt/constraints.txt \
    && if ! grep -qi "^triton==$ROCM_TRITON" /opt/constraints.txt; then \
        echo "The base has no Triton $ROCM_TRITON. Set ROCM_TRITON to its version." >&2; exit 1; \
    fi
RUN chmod 711 /root && install -d -m 1777 /root/.cache
ENV NIBBLE_HOST=0.0.0.0 \
    XDG_CACHE_HOME=/root/.cache \
    HF_HOME=/root/.cache/huggingface \
    TRITON_CACHE_DIR=/root/.cache/triton
VOLUME /root/.cache
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=15s --start-period=2h \
    CMD ["python3", "-P", "-m", "nibble.server.cli.healthcheck"]
ENTRYPOINT ["nibble", "serve"]


FROM rocm AS gfx942
COPY . /opt/nibble
RUN pip install --no-cache-dir -c /opt/constraints.txt /opt/nibble


FROM rocm AS gfx950
# AITER compiles each kernel on first use, and the base holds only ROCm's run-time half.
ARG ROCM_INDEX=https://repo.amd.com/rocm/whl-multi-arch/
RUN pip install --no-cache-dir -c /opt/constraints.txt --index-url "$ROCM_INDEX" \
        "rocm[devel]==$(rocm-sdk version)" \
    && rocm-sdk init
# v0.1.20.post1, which kernels/gemm/aiter.py is written for.
ARG AITER_COMMIT=de07f3885ee5f2030ba72b6cc5940d674fd457cf
# Only some versions of AITER read the first, when they are built and when they run.
ENV AITER_MXFP4_MOE_SF=1 \
    GPU_ARCHS=gfx950
# Its setup script would replace Triton, unless it both sees ours and is told to keep it.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir -c /opt/constraints.txt \
        flydsl==0.3.1 ninja packaging pandas psutil "pybind11>=3.0.1" setuptools_scm wheel \
    && AITER_USE_SYSTEM_TRITON=1 pip install --no-cache-dir -c /opt/constraints.txt \
        --no-build-isolation "amd-aiter @ git+https://github.com/ROCm/aiter.git@$AITER_COMMIT"
# AITER loads any module that has the right name, so each version gets a folder of its own.
ENV AITER_JIT_DIR=/root/.cache/aiter/$AITER_COMMIT \
    FLYDSL_RUNTIME_CACHE_DIR=/root/.cache/aiter/$AITER_COMMIT/flydsl
COPY . /opt/nibble
RUN pip install --no-cache-dir -c /opt/constraints.txt /opt/nibble


# Last, so that it is the default.
FROM nvidia AS cuda

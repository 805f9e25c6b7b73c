# docker build --target cuda|thor|spark|gfx942|gfx950|cpu -t nibble .
# docs/containers.md has the line that runs each. configs/gpus.json says what each carries.
#
# Every image holds compiled bytecode, since Python would otherwise compile torch at each start.
# Every image also has `vllm` as a link to `nibble`, for Helm charts that hard-code `vllm serve`.

ARG BASE_IMAGE=ubuntu:24.04
ARG ROCM_IMAGE=rocm/pytorch:rocm7.14_ubuntu24.04_py3.12_pytorch_release_2.11.0
# AMD's own image, with its release of AITER and the HIP compiler that AITER needs at run time.
ARG AITER_IMAGE=rocm/vllm:rocm10.0.0_ubuntu24.04_py3.14_pytorch_2.12.0_vllm_0.27.0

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
RUN pip install --no-cache-dir --compile -c /opt/constraints.txt --index-url "$CPU_TORCH_INDEX" torch
COPY . /opt/nibble
RUN pip install --no-cache-dir --compile -c /opt/constraints.txt /opt/nibble \
    && ln -s "$(command -v nibble)" /usr/local/bin/vllm


FROM base AS nvidia
# torch has a layer of its own, so that a change to Nibble does not download it again.
RUN pip install --no-cache-dir --compile -r /opt/constraints.txt
COPY . /opt/nibble
RUN pip install --no-cache-dir --compile -c /opt/constraints.txt /opt/nibble \
    && ln -s "$(command -v nibble)" /usr/local/bin/vllm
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
RUN pip install --no-cache-dir --compile --no-deps "triton==$SPARK_TRITON"
# Triton 3.9 warns unless this is set. 1 keeps the fused multiply-adds of earlier versions.
ENV TRITON_DEFAULT_FP_FUSION=1


# The ROCm stages repeat the settings of `base`, since a stage has one parent. They add
# HSA_NO_SCRATCH_RECLAIM, which RCCL requires with older firmware.
FROM ${ROCM_IMAGE} AS gfx942
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates gcc g++ libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
# PyPI's torch and Triton are CUDA builds: hold every later install to the base's own.
ARG ROCM_TRITON=3.7.1
RUN pip list --format=freeze > /opt/installed.txt \
    && grep -iE '^(torch|triton)==' /opt/installed.txt > /opt/constraints.txt \
    && if ! grep -qi "^triton==$ROCM_TRITON" /opt/constraints.txt; then \
        echo "The base has no Triton $ROCM_TRITON. Set ROCM_TRITON to its version." >&2; exit 1; \
    fi
# The base's packages may lack bytecode. Some of their .py files are templates that do not compile.
RUN python3 -c "import compileall, site; compileall.compile_dir(site.getsitepackages()[0], quiet=2)"
RUN chmod 711 /root && install -d -m 1777 /root/.cache
ENV NIBBLE_HOST=0.0.0.0 \
    XDG_CACHE_HOME=/root/.cache \
    HF_HOME=/root/.cache/huggingface \
    TRITON_CACHE_DIR=/root/.cache/triton \
    HSA_NO_SCRATCH_RECLAIM=1
VOLUME /root/.cache
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=15s --start-period=2h \
    CMD ["python3", "-P", "-m", "nibble.server.cli.healthcheck"]
ENTRYPOINT ["nibble", "serve"]
COPY . /opt/nibble
RUN pip install --no-cache-dir --compile -c /opt/constraints.txt /opt/nibble \
    && ln -s "$(command -v nibble)" /usr/local/bin/vllm


FROM ${AITER_IMAGE} AS gfx950
# This base's Python is not Ubuntu's, and brings its own headers.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates gcc g++ libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# kernels/gemm/aiter.py is written for this release of AITER. vLLM gives up its command.
ARG AITER_VERSION=0.1.20.post1
ARG AITER_TRITON=3.8.0
RUN pip uninstall -y vllm \
    && pip list --format=freeze > /opt/installed.txt \
    && grep -iE '^(torch|triton|amd.aiter)==' /opt/installed.txt > /opt/constraints.txt \
    && if ! grep -qi "^triton==$AITER_TRITON" /opt/constraints.txt \
        || ! grep -qi "^amd.aiter==$AITER_VERSION" /opt/constraints.txt; then \
        echo "Set AITER_TRITON and AITER_VERSION to the base's versions:" >&2; \
        cat /opt/constraints.txt >&2; exit 1; \
    fi
# The base's packages may lack bytecode. Some of their .py files are templates that do not compile.
RUN python3 -c "import compileall, site; compileall.compile_dir(site.getsitepackages()[0], quiet=2)"
# AITER compiles the kernels that its release lacks into its own folder, so any --user may add
# files there. AITER_JIT_DIR or FLYDSL_RUNTIME_CACHE_DIR would hide the prebuilt kernels.
RUN site="$(python3 -c 'import site; print(site.getsitepackages()[0])')" \
    && find "$site/aiter/jit" -type d -exec chmod 1777 {} +
# Only some versions of AITER read the first. docs/containers.md says which.
ENV AITER_MXFP4_MOE_SF=1 \
    GPU_ARCHS=gfx950
RUN chmod 711 /root && install -d -m 1777 /root/.cache
ENV NIBBLE_HOST=0.0.0.0 \
    XDG_CACHE_HOME=/root/.cache \
    HF_HOME=/root/.cache/huggingface \
    TRITON_CACHE_DIR=/root/.cache/triton \
    HSA_NO_SCRATCH_RECLAIM=1
VOLUME /root/.cache
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=15s --start-period=2h \
    CMD ["python3", "-P", "-m", "nibble.server.cli.healthcheck"]
ENTRYPOINT ["nibble", "serve"]
COPY . /opt/nibble
RUN pip install --no-cache-dir --compile -c /opt/constraints.txt /opt/nibble \
    && ln -s "$(command -v nibble)" /usr/local/bin/vllm


# Last, so that it is the default.
FROM nvidia AS cuda

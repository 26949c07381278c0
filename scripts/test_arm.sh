#!/usr/bin/env bash
# Test the ARM kernels on an x86 Linux machine, under emulation. Needs qemu-aarch64 (Debian's qemu-user) and micromamba.
# The first run fetches about 1 GB into .peer/arm. On an ARM machine, scripts/test.sh tests the same kernels directly.
set -euo pipefail
cd "$(dirname "$0")/.."

arm=$PWD/.peer/arm
if [ ! -e "$arm/ready" ]; then
  micromamba create --quiet --yes --prefix "$arm/python" --platform linux-aarch64 --channel conda-forge \
    python=3.11 sysroot_linux-aarch64=2.34 libgomp libstdcxx
  # This is the last torch whose ARM wheel needs no CUDA. The kernels take only its tensors.
  .venv/bin/python -m pip install --quiet --upgrade --target "$arm/packages" --only-binary :all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --no-deps \
    "numba==$(.venv/bin/python -c 'import numba; print(numba.__version__)')" \
    "llvmlite==$(.venv/bin/python -c 'import llvmlite; print(llvmlite.__version__)')" \
    numpy torch==2.10.0 typing-extensions safetensors filelock tokenizers regex
  touch "$arm/ready"
fi
export PYTHONPATH=$arm/packages:$PWD:$PWD/tests NUMBA_CACHE_DIR=$arm/kernels NUMBA_CPU_NAME=generic NUMBA_CPU_FEATURES=
exec qemu-aarch64 -cpu neoverse-n1 -L "$arm/python/aarch64-conda-linux-gnu/sysroot" \
  -E "LD_LIBRARY_PATH=$arm/python/lib" "$arm/python/bin/python3.11" -u tests/kernels/on_arm.py

#!/usr/bin/env bash
# Try relufy on this machine's GPU: timings, then the commands and the tests. Installs and fetches nothing.
# Results go to $OUT (default: out/gpu_check). With --toy, it needs no GPU. --help lists the other options.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
site=$(mktemp -d)
trap 'rm -r "$site"' EXIT
cp -r relufy "$site" && cp -r cli configs recipes "$site/relufy" # laid out as pip would
export PYTHONPATH=$site:$PWD/scripts:$PWD/tests${PYTHONPATH:+:$PYTHONPATH} PYTHONSAFEPATH=1 PYTHONUNBUFFERED=1
export HF_HUB_OFFLINE=1 PYTEST_ADDOPTS="--full ${PYTEST_ADDOPTS:-}" # Every GPU test, not the sample that CI runs.

if [[ " $* " == *" --toy "* || " $* " == *" --help "* ]]; then
  export RELUFY_TEST_DEVICE=cpu TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=
else
  if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "Error: the torch of $python sees no GPU. Set PYTHON to one that does, or pass --toy." >&2
    exit 2
  fi
  export RELUFY_TEST_DEVICE=cuda
  unset TRITON_INTERPRET
fi

"$python" scripts/gpu_check.py --out "${OUT:-out/gpu_check}" "$@"

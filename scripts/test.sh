#!/usr/bin/env bash
# Set everything up and run the quick tests, or with --all first, the slow ones too. Other arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

tier="not slow"
if [ "${1:-}" = --all ]; then
  tier=""
  shift
fi
scripts/setup.sh
# The models are tiny, so a process for each core is far quicker than threads. Threads that spun would starve the others.
OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive exec .venv/bin/python -m pytest --numprocesses auto --maxprocesses 4 -m "$tier" "$@"

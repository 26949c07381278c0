#!/usr/bin/env bash
# Set everything up and run the quick tests. With --all first, run everything that CI runs. With --full first, run
# every case of the sweeps that CI only samples (see tests/tiers.py). Other arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

tier="not slow"
case "${1:-}" in
  --all) tier="" && shift ;;
  --full) tier="" ;; # pytest takes this flag too.
esac
scripts/setup.sh
# The models are tiny, so a process for each core is far quicker than threads. Threads that spun would starve the others.
export OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive
# Work stealing gives each process consecutive tests, so that it builds few of the fixtures that the others build.
exec .venv/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m "$tier" "$@"

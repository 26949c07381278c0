#!/usr/bin/env bash
# Set everything up, then ReLU-fy, fine-tune, measure and run a small model. Arguments go to demo.py.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh
exec .venv/bin/python scripts/demo.py "$@"

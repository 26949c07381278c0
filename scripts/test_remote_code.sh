#!/usr/bin/env bash
# Load every kind of checkpoint in a fresh environment that has no relufy, and the version of transformers that is given.
# Usage: scripts/test_remote_code.sh 4.57 [--full]
set -euo pipefail
cd "$(dirname "$0")/.."

version=$1
shift
environment=$PWD/.peer/transformers-$version
[ -d "$environment" ] || "${PYTHON:-python3}" -m venv "$environment"
"$environment/bin/python" -m pip install --quiet torch==2.13.0
"$environment/bin/python" -m pip install --quiet "transformers==$version.*" accelerate lm-eval
RELUFY_TEST_PYTHON=$environment/bin/python scripts/test.sh --all tests/models/test_remote_code.py -k 'each_kind or lm_eval' "$@"

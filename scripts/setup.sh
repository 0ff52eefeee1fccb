#!/usr/bin/env bash
# Makes .venv with the project and its development tools. Safe to repeat.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/python ] || python3 -m venv .venv
.venv/bin/python -m pip install --quiet --editable '.[dev]'

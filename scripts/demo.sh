#!/usr/bin/env bash
# Sets up, then compares ERM with InCo on data that needs no download.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
.venv/bin/ood-bench sweep --algorithms ERM InCo --datasets ColoredDigits --output_dir results/demo
.venv/bin/ood-bench report results/demo

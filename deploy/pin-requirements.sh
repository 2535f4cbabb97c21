#!/usr/bin/env bash
# Pins the images' packages from pyproject.toml, for x86-64 and Arm. Needs uv, from the dev extra.
# Existing pins are kept where they still fit. Arguments go to `uv pip compile`, such as --upgrade.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH="$PWD/.venv/bin:$PATH"
pins=deploy/requirements

pin() {
    local image=$1
    shift
    uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --no-annotate \
        --custom-compile-command deploy/pin-requirements.sh --output-file "$pins/$image.txt" "$@"
}

pin calibration --extra torch "$@"
# A threshold holds only for the pixels and arithmetic it was fitted on, so the versions must agree.
pin serving --constraints $pins/calibration.txt --excludes $pins/calibration-only.in "$@"
pin serving-cuda --constraints $pins/calibration.txt --excludes $pins/calibration-only.in \
    --extra cuda "$@"

#!/usr/bin/env bash
# Temporal's command line, whose development server tests/real/test_temporal.py starts.
set -euo pipefail

target="${FLOWTAPE_TEST_TOOLS:-$HOME/.cache/flowtape-test-tools}/temporal"

if [ ! -x "$target/bin/temporal" ]; then
    micromamba create --quiet --yes --prefix "$target" --channel conda-forge temporalio-cli
fi

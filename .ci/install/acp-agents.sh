#!/usr/bin/env bash
# Pinned copies of Gemini CLI and OpenCode, and the protocol's schema, for tests/real/test_acp.py.
set -euo pipefail

target="${FLOWTAPE_TEST_TOOLS:-$HOME/.cache/flowtape-test-tools}/acp-agents"
# `opencode-ai` is only a script that finds this program, and would install four builds of it.
opencode="opencode-linux-$(node -p process.arch)"
packages=(@google/gemini-cli@0.72.0 "$opencode@1.19.5" @agentclientprotocol/sdk@2.14.0)

if [[ "$(cat "$target/installed" 2>/dev/null)" != "${packages[*]}" ]]; then
    mkdir -p "$target"
    npm install --prefix "$target" --ignore-scripts --no-audit --no-fund --save-exact "${packages[@]}"
    echo "${packages[*]}" >"$target/installed"
fi

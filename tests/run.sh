#!/usr/bin/env bash
# Runs every check, or those named: tests/run.sh [--list] [STAGE...]. xtask/src/stages lists them.
exec "$(dirname "$(realpath "$0")")/../xtask/run" test "$@"

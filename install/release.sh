#!/usr/bin/env bash
# Builds and audits the archives and the wheel of a release. xtask/src/release does the work.
exec "$(dirname "$(realpath "$0")")/../xtask/run" release "$@"

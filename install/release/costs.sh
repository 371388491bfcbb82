#!/usr/bin/env bash
# Prints what each feature, LTO and stripping do to the library's size.
exec "$(dirname "$(realpath "$0")")/../../xtask/run" costs "$@"

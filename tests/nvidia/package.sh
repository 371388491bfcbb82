#!/usr/bin/env bash
# Puts the Python package from a debug build in FOLDER, beside torch_backend.py, which then finds it.
set -euo pipefail

(($# == 1)) || { echo "usage: $0 FOLDER" >&2 && exit 2; }
mkdir -p "$1"
folder=$(realpath "$1")
cd "$(dirname "$0")/../.."
PYO3_NO_PYTHON=1 cargo build --locked -p oxccl-python
cp -r bindings/python/{oxccl,_oxccl_autoload.py} tests/nvidia/{torch_backend,nccl_parity}.py "$folder"
strip -o "$folder/oxccl/_native.abi3.so" "${CARGO_TARGET_DIR:-target}/debug/liboxccl_native.so"

#!/usr/bin/env bash
# Prints src/generated.rs. It needs rustfmt, and Debian 12's packages bindgen and libze-dev.
set -euo pipefail
cd "$(dirname "$0")"

# Flags are passed as integers, so nothing refers to their enums.
readonly FLAGS='init|command_queue_group_property|event_pool|event_scope|device_fp|device_module'
readonly TYPES="Api|zex.*|ze_relaxed_allocation_limits_exp_.*|ze_($FLAGS)_flag_t"

{
    echo "// Made by generate.sh from Level Zero's headers, which are Copyright Intel Corporation, under the MIT licence."
    bindgen wrapper.h --allowlist-type "$TYPES" --allowlist-var 'ZE_MEMORY_TYPE_.*' \
        --no-prepend-enum-name --no-layout-tests --no-doc-comments --no-derive-debug --with-derive-default \
        --size_t-is-usize --use-core --ctypes-prefix ::core::ffi --disable-header-comment --no-rustfmt-bindings
    echo "pub(crate) const NAMES: &str = \"\\"
    sed -n 's/^ *ENTRY(\(.*\))$/    \1\\0\\/p' wrapper.h
    echo '";'
} | rustfmt --edition 2024 --config-path ../../../rustfmt.toml

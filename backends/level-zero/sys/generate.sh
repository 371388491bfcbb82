#!/usr/bin/env bash
# Prints src/generated.rs. It needs rustfmt, and Debian 12's packages bindgen and libze-dev.
set -euo pipefail
cd "$(dirname "$0")"

# Flags are passed as integers, so nothing refers to their enums.
readonly FLAGS='init|command_queue_group_property|event_pool|event_scope|device_fp'
readonly MEMORY_FLAGS='device_mem_alloc|host_mem_alloc|external_memory_type|ipc_memory|memory_compression_hints_ext|kernel_indirect_access'
readonly EXTENSIONS='ze_relaxed_allocation_limits_exp_.*|ze_external_memory_(export_desc|..port_fd)_t|ze_memory_compression_hints_ext_desc_t'
readonly TYPES="Api|$EXTENSIONS|ze_($FLAGS|$MEMORY_FLAGS)_flag_t"

{
    echo "// Made by generate.sh from Level Zero's headers, which are Copyright Intel Corporation, under the MIT licence."
    bindgen wrapper.h --allowlist-type "$TYPES" --allowlist-var 'ZE_COMMAND_QUEUE_.*|ZE_MEMORY_TYPE_.*|ZE_RESULT_.*|ZEX_.*' \
        --no-prepend-enum-name --no-layout-tests --no-doc-comments --no-derive-debug --with-derive-default \
        --size_t-is-usize --use-core --ctypes-prefix ::core::ffi --disable-header-comment --no-rustfmt-bindings
    echo "pub(crate) const NAMES: &str = \"\\"
    sed -n 's/^ *ENTRY(\(.*\))$/    \1\\0\\/p' wrapper.h
    echo '";'
} | rustfmt --edition 2024 --config-path ../../../rustfmt.toml

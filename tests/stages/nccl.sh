# shellcheck shell=bash
# What `cargo test` leaves of libnccl.so.2. tests/nvidia/nccl.sh runs it under PyTorch and CuPy.

stage_nccl() {
    local nvidia=$TOOLS/nccl-2.32.7
    need_nvidias_nccl "$nvidia"
    need_libfabric
    CPATH=$nvidia TEST_NVIDIA_NCCL=$nvidia cargo test --locked --test programs -- --ignored nvidias
    check_all_in_one_process
}

# need_nvidias_nccl FOLDER-VERSION: its header and its library, which is never loaded.
need_nvidias_nccl() {
    [[ ! -f $1/libnccl.so.2 ]] || return 0
    need_pypi
    pip install --quiet --disable-pip-version-check --no-cache-dir --no-deps --upgrade --target "$1/wheel" \
        "nvidia-nccl-cu13==${1##*-}" || missing "nvidia-nccl-cu13 from PyPI"
    # All that the header needs of CUDA's.
    printf '%s\n' '#include <stddef.h>' 'typedef struct CUstream_st *cudaStream_t;' \
        'typedef struct CUevent_st *cudaEvent_t;' >"$1/cuda_runtime.h"
    touch "$1/cuda_fp16.h"
    mv "$1"/wheel/nvidia/nccl/{include/nccl.h,lib/libnccl.so.2} "$1"
    rm -r "$1/wheel"
}

check_all_in_one_process() {
    local site=$TARGET/nccl-site
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || missing "Python 3.11"
    cargo build --locked --bins
    PYO3_NO_PYTHON=1 cargo build --locked -p oxccl-c -p oxccl-nccl -p oxccl-nccl-net -p oxccl-python
    rm -rf "$site"
    mkdir "$site"
    cp -r bindings/python/oxccl "$site"
    ln -s "$TARGET/debug/liboxccl_native.so" "$site/oxccl/_native.abi3.so"
    PYTHONPATH=$site NCCL_SOCKET_IFNAME=lo FI_PROVIDER=tcp timeout 120 "$TARGET/debug/oxccl" run -n 2 -- \
        python3 bindings/nccl/tests/beside_the_rest.py "$TARGET/debug"
}

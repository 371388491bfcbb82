# shellcheck shell=bash
# What `cargo test` leaves of libnccl.so.2. tests/nvidia/nccl.sh runs it under PyTorch and CuPy.

stage_nccl() {
    need nvidias-nccl libfabric
    TEST_NVIDIA_NCCL=$TOOLS/nccl cargo test --locked --test programs -- --ignored nvidias
    check_all_in_one_process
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

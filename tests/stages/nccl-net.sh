# shellcheck shell=bash
# libnccl-net.so, driven as NCCL drives it. tests/nvidia/plugin.sh runs it under NCCL itself.

stage_nccl_net() {
    local folder=$TARGET/nccl-net new=$TOOLS/libfabric/lib version
    need libfabric libfabric-2
    build_strict_libfabric
    cargo build --locked
    mkdir -p "$folder/broken"
    build_plugin_driver "$folder"

    export NCCL_SOCKET_IFNAME="=lo" FI_PROVIDER=tcp
    for version in 6 9 11; do
        LD_LIBRARY_PATH=$new drive_plugin "$version" works "provider tcp on lo (127.0.0.1)"
    done
    drive_plugin 11 works "provider tcp"
    NCCL_NET_OPTIONAL_RECV_COMPLETION=0 LD_LIBRARY_PATH=$new drive_plugin 9 works "provider tcp"
    FI_PROVIDER=shm LD_LIBRARY_PATH=$new drive_plugin 11 works "provider shm"
    OXCCL_OFI_FORCE_REGISTRATION=on LD_LIBRARY_PATH=$new drive_plugin 11 works "registered memory"
    LD_LIBRARY_PATH=$TARGET/strict-libfabric drive_plugin 11 works "registered memory"

    drive_plugin_with_cuda

    : >"$folder/broken/libfabric.so.1"
    LD_LIBRARY_PATH=$folder/broken drive_plugin 6 declines "cannot load libfabric"
    export LD_LIBRARY_PATH=$new
    FI_PROVIDER=%s%n drive_plugin 11 declines 'no provider of reliable messages (FI_PROVIDER is "%s%n")'
    NCCL_SOCKET_IFNAME=absent0 drive_plugin 9 declines "NCCL_SOCKET_IFNAME=absent0 matches no interface"
    OXCCL_IFACE=absent1 drive_plugin 11 declines "OXCCL_IFACE=absent1 matches no interface"
    OXCCL_OFI_NICS=absent2 drive_plugin 11 declines 'has no NIC called "absent2"'
    OXCCL_OFI_FORCE_REGISTRATION=maybe drive_plugin 11 declines "must be 1 or 0"
}

drive_plugin_with_cuda() {
    local -x LD_LIBRARY_PATH=$TARGET/strict-libfabric:$TARGET/nccl-net NCCL_PROTO=Simple
    drive_plugin 6 direct "with device memory"
    drive_plugin 11 direct "with device memory"
    STRICT_DEVICE_MEMORY=lost drive_plugin 11 loses "with device memory"
    STRICT_DEVICE_MEMORY=refused drive_plugin 11 stages "host memory only: libfabric cannot register memory"
    STRICT_DEVICE_MEMORY=misplaced drive_plugin 11 stages "does not read what the device has written"
    STRICT_DEVICE_MEMORY=absent drive_plugin 9 stages "registered memory"
    CUDA_HAS_NO_DMA_BUF=1 drive_plugin 11 stages "cuMemGetHandleForAddressRange failed with CUDA's error 801"
    NCCL_PROTO=LL128,Simple drive_plugin 11 stages "unless NCCL_PROTO=Simple"
    OXCCL_OFI_DEVICE_MEMORY=off drive_plugin 11 stages "registered memory"
}

# build_plugin_driver FOLDER
build_plugin_driver() {
    cc -Wall -Wextra -Werror -O1 -pthread bindings/nccl-net/tests/driver.c -ldl -o "$1/driver"
    cc -Wall -Wextra -Werror -shared -fPIC -Wl,-soname,libcuda.so.1 bindings/nccl-net/tests/cuda.c -o "$1/libcuda.so.1"
}

# drive_plugin VERSION works|declines|stages|direct|loses PART-OF-THE-LOG
drive_plugin() {
    echo "version $1 with $FI_PROVIDER from ${LD_LIBRARY_PATH:-the system} $2: $3"
    "$TARGET/nccl-net/driver" "$TARGET/debug/libnccl_net.so" "$@"
}

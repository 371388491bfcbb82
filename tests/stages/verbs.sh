# shellcheck shell=bash
# The libfabric transport and the NCCL plugin on a real RDMA stack: soft-RoCE, in a guest.

stage_verbs() {
    local guest=$TOOLS/guest folder=$TARGET/verbs name path
    [[ $(uname -m) == x86_64 ]] || missing "x86-64, for the guest's kernel"
    need_libfabric
    need_libfabric_2 "$TOOLS/libfabric"
    need_package ibverbs-providers iproute2
    [[ -f $guest/kernel ]] || { need_package_lists && tests/suites/verbs/guest.sh build "$guest"; } ||
        missing "Debian's QEMU and kernel"
    mkdir -p "$folder"
    cargo build --locked
    build_plugin_driver "$folder"
    cargo test --locked --no-run --test ofi --test verbs --test conformance --test faults --message-format json |
        sed -nE 's/.*"kind":\["test"\].*"name":"([a-z]+)".*"executable":"([^"]+)".*/\1 \2/p' |
        while read -r name path; do strip -o "$folder/$name" "$path"; done
    strip -o "$folder/libnccl-net.so" "$TARGET/debug/libnccl_net.so"
    tests/suites/verbs/guest.sh run "$guest" "TEST_KILLS=${TEST_KILLS:-50}" "TEST_VERBS_ALL=${TEST_VERBS_ALL:-}" \
        tests/suites/verbs/suites.sh "$folder" "$TOOLS/libfabric/lib"
}

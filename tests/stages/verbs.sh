# shellcheck shell=bash
# The libfabric transport and the NCCL plugin on a real RDMA stack: soft-RoCE, in a guest.

# A full run has the two halves in different lanes.
stage_verbs() {
    (stage_verbs_build)
    stage_verbs_guests
}

stage_verbs_build() {
    local folder=$TARGET/verbs name path
    need guest libfabric libfabric-2 ibverbs-providers iproute2
    mkdir -p "$folder"
    cargo build --locked
    build_plugin_driver "$folder"
    wrap_libfabric_2 mapped_dma_bufs.c "$folder/mapped"
    for name in ofi verbs conformance faults; do
        path=$("$XTASK" test-program $name)
        strip -o "$folder/$name" "$path"
    done
    strip -o "$folder/libnccl-net.so" "$TARGET/debug/libnccl_net.so"
    strip -o "$folder/oxccl" "$TARGET/debug/oxccl"
}

stage_verbs_guests() {
    local folder=$MAIN_TARGET/verbs other status=0
    [[ -f $folder/oxccl ]] || die "run the stage verbs_build first"
    echo "The system's libfabric as root, and meanwhile libfabric 2 as an ordinary user"
    in_guest user "$folder" "$TOOLS/libfabric/lib" &>"$folder.log" &
    other=$!
    in_guest root "$folder" || status=1
    wait "$other" || status=1
    cat "$folder.log"
    return "$status"
}

in_guest() {
    # A background job would ignore Ctrl-C.
    env --default-signal=INT tests/suites/verbs/guest.sh run "$TOOLS/guest" "TEST_KILLS=${TEST_KILLS:-50}" \
        "TEST_VERBS_ALL=${TEST_VERBS_ALL:-}" tests/suites/verbs/suites.sh "$@"
}

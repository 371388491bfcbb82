# shellcheck shell=bash
# The libfabric transport and the NCCL plugin on a real RDMA stack: soft-RoCE, in a guest.

# A full run has the two halves in different lanes.
stage_verbs() {
    (stage_verbs_build)
    stage_verbs_guests
}

stage_verbs_build() {
    local guest=$TOOLS/guest folder=$TARGET/verbs name path
    trap 'echo $? >"$TARGET/verbs.status"' EXIT
    [[ $(uname -m) == x86_64 ]] || missing "x86-64, for the guest's kernel"
    need_libfabric
    need_libfabric_2 "$TOOLS/libfabric"
    need_package ibverbs-providers iproute2
    [[ -f $guest/kernel ]] || { need_package_lists && tests/suites/verbs/guest.sh build "$guest"; } ||
        missing "Debian's QEMU and kernel"
    mkdir -p "$folder"
    cargo build --locked
    build_plugin_driver "$folder"
    wrap_libfabric_2 mapped_dma_bufs.c "$folder/mapped"
    cargo test --locked --no-run --test ofi --test verbs --test conformance --test faults --message-format json |
        sed -nE 's/.*"kind":\["test"\].*"name":"([a-z]+)".*"executable":"([^"]+)".*/\1 \2/p' |
        while read -r name path; do strip -o "$folder/$name" "$path"; done
    strip -o "$folder/libnccl-net.so" "$TARGET/debug/libnccl_net.so"
    strip -o "$folder/oxccl" "$TARGET/debug/oxccl"
}

stage_verbs_guests() {
    local folder=${MAIN_TARGET:-$TARGET}/verbs other status
    until [[ -s $folder.status ]]; do
        [[ -n ${MAIN_TARGET:-} ]] || die "run the stage verbs_build first"
        sleep 1
    done
    status=$(<"$folder.status")
    ((status == 0)) || return "$status"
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

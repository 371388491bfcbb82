# shellcheck shell=bash
# What needs no outside library.

stage_test() {
    cargo test --locked --no-fail-fast
}

stage_hosts() {
    unshare --net true 2>/dev/null || missing "root, to make network namespaces"
    need iproute2 nftables libfabric
    # A new namespace has ::1 even where the machine has turned IPv6 off.
    unshare --net sh -c 'ip link set lo up && cargo test --locked --test tcp -- --ignored'
    cargo test --locked --lib -- --ignored across_hosts
    cargo test --locked --test cluster -- --ignored
    cargo test --locked --test cli -- --ignored across_hosts
}

stage_loom() {
    # A folder of its own, or the flag would rebuild everything twice a run.
    RUSTFLAGS="--cfg loom" cargo test --locked --target-dir "$TARGET/loom" -p oxccl-shm --lib
}

stage_examples() {
    local source ranks
    cargo build --locked --bins --examples
    for source in examples/*.rs; do
        for ranks in 1 3; do
            echo "$source with -n $ranks"
            timeout 120 "$TARGET/debug/oxccl" run -n "$ranks" -- \
                "$TARGET/debug/examples/$(basename "$source" .rs)"
        done
    done
    timeout 120 "$TARGET/debug/oxccl" run -n 4 --keep-going -- "$TARGET/debug/examples/survive" 0 |
        grep 'rank 2 of 3 has finished'
}

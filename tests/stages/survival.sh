# shellcheck shell=bash
# Chaos trials, and the fuzz targets.

# TEST_CHAOS_TRIALS sets how many. Half run on loopback, and the rest in network namespaces.
stage_chaos() {
    local program
    unshare --net true 2>/dev/null || missing "root, to make network namespaces"
    # The system's libfabric takes several times as long to start.
    need iproute2 nftables libfabric-2
    program=$("$XTASK" test-program chaos)
    LD_LIBRARY_PATH=$TOOLS/libfabric/lib "$XTASK" chaos "$program" "${TEST_CHAOS_TRIALS:-40}"
}

# Checks that the targets compile. TEST_FUZZ_SECONDS runs each for so long, which needs Rust's nightly.
stage_fuzz() {
    local name
    # The versions that the library is built with.
    cp Cargo.lock fuzz/
    RUSTFLAGS="--cfg fuzzing -D warnings" cargo check --manifest-path fuzz/Cargo.toml --no-default-features \
        --target-dir "$TARGET/fuzz"
    [[ -n ${TEST_FUZZ_SECONDS:-} ]] || return 0

    cargo +nightly --version || missing "Rust's nightly toolchain"
    PATH=$PATH:$TOOLS/cargo-fuzz/bin
    command -v cargo-fuzz >/dev/null ||
        cargo install --locked --debug --root "$TOOLS/cargo-fuzz" cargo-fuzz@0.13.2 || missing cargo-fuzz
    for name in $(cargo fuzz list); do
        OXCCL_LOG=off cargo +nightly fuzz run --target-dir "$TARGET/fuzz" "$name" -- -dict=fuzz/words.dict \
            -max_total_time="$TEST_FUZZ_SECONDS" -max_len=8192 -len_control=5 -timeout=10 -malloc_limit_mb=16
    done
}

# shellcheck shell=bash
# Chaos trials, and the fuzz targets.

# TEST_CHAOS_TRIALS sets how many. Half run on loopback, and the rest in network namespaces.
stage_chaos() {
    local trials=${TEST_CHAOS_TRIALS:-40} batches=10 batch test jobs=() failed=0 logs=$TARGET/chaos program
    unshare --net true 2>/dev/null || missing "root, to make network namespaces"
    need_system ip iproute2
    need_system nft nftables
    # The system's libfabric takes several times as long to start.
    need_libfabric_2 "$TOOLS/libfabric"
    program=$(cargo test --locked --no-run --test chaos --message-format json-render-diagnostics |
        sed -nE 's/.*"name":"chaos".*"executable":"([^"]+)".*/\1/p')
    rm -rf "$logs" && mkdir -p "$logs"
    # A trial mostly waits, so many run at once.
    for ((batch = 0; batch < batches; batch++)); do
        test=$( ((batch < 5)) && echo on_loopback || echo in_namespaces)
        TEST_CHAOS_SEEDS=$((trials * batch / batches))..$((trials * (batch + 1) / batches)) \
            LD_LIBRARY_PATH=$TOOLS/libfabric/lib "$program" "$test" --include-ignored --nocapture &>"$logs/$batch" &
        jobs+=($!)
    done
    for batch in "${!jobs[@]}"; do
        wait "${jobs[batch]}" || { failed=1 && tail -n 80 "$logs/$batch"; }
    done
    awk '/^trial/ { trials++; faults += $5; shrinks += $7; last_calls += $9; lossy += $11 > 0 }
        END {
            print trials " trials, " faults " faults, " shrinks " shrinks, " last_calls " last calls, " lossy " with packet loss"
            exit !(shrinks && last_calls && lossy)
        }' "$logs"/* || failed=1
    return "$failed"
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

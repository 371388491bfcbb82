# shellcheck shell=bash
# The core, shared memory, TCP and the CPU's kernels under AddressSanitizer, which finds leaks too.

# TEST_SANITIZER_ALL=1 adds the unit tests, the kernels' slow tests and nearly all of the conformance suite.
stage_sanitizer() {
    local fault said leaky=a_forgotten_request
    compgen -G "$(rustc --print target-libdir)/librustc*_rt.asan.a" >/dev/null ||
        missing "a Rust that comes with AddressSanitizer, as rustup's does"

    for fault in heap-buffer-overflow heap-use-after-free; do
        said=$(sanitized --test api -- --ignored "misuse::${fault//-/_}" 2>&1) || true
        [[ $said == *"AddressSanitizer: $fault"* ]] || die "a $fault went unnoticed:"$'\n'"$said"
    done
    sanitized --test api -- --skip $leaky
    ASAN_OPTIONS=detect_leaks=0 sanitized --test api -- $leaky
    if [[ -n ${TEST_SANITIZER_ALL:-} ]]; then
        # The first two have no unsafe code, and the limits would run out of time.
        sanitized --lib --test cpu --test tcp --test conformance -- --skip plan:: --skip election:: --skip limits::
    else
        sanitized --test tcp -- --skip ipv6::
        PROPTEST_CASES=60 sanitized --test cpu -- properties::
        TEST_SIZES=3 sanitized --test conformance -- \
            {on_a_late_device,on_uneven_hosts}::{counts_around,sends_and}
    fi
}

# sanitized CARGO-TEST-ARGUMENT...: without the optimiser, which would take longer than the tests do.
sanitized() {
    # The flag is unstable, but stable Rust ships the runtime. With a target named, macros are built without it.
    RUSTC_BOOTSTRAP=1 RUSTFLAGS="-Zsanitizer=address --cfg sanitized" \
        cargo test --locked --quiet --target "$(rustc --print host-tuple)" --target-dir "$TARGET/sanitizer" \
        --config profile.dev.opt-level=0 --config profile.dev.package.oxccl-cpu.opt-level=1 \
        -p oxccl -p oxccl-cpu -p oxccl-os -p oxccl-shm -p oxccl-tcp -p oxccl-tests \
        --no-default-features --features oxccl/default "$@"
}

# shellcheck shell=bash
# What users and packagers get. `reproducible` and `aarch64` run only when they are named.

stage_features() {
    need_mpi_to_build
    need oldest-rust
    "$XTASK" features
}

stage_archives() {
    need g++ binutils glibc libgcc
    test_xtask --test release -- --ignored --nocapture archives::
}

stage_crates() {
    [[ -e .git ]] || missing "a git checkout"
    need_mpi_to_build
    test_xtask --test release -- --ignored --nocapture crates::
}

stage_reproducible() {
    [[ -e .git ]] || missing "a git checkout"
    unshare --map-root-user --net true || missing "leave to make namespaces"
    need glibc
    test_xtask --test release -- --ignored --nocapture reproducible::
}

stage_aarch64() {
    local triple=aarch64-unknown-linux-gnu qemu=(qemu-aarch64 -L /usr/aarch64-linux-gnu) built example
    built=$TARGET/$triple/debug
    need qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
    cargo build --locked --bins
    if [[ ! -d $(rustc --print target-libdir --target $triple) ]] && ! rustup target add $triple; then
        echo "Building the standard library for $triple from its source."
        need oldest-rust-with-source
        export RUSTC_BOOTSTRAP=1 CARGO_UNSTABLE_BUILD_STD=std,panic_unwind
    fi
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="${qemu[*]}"

    install/install.sh --target $triple --profile dev --without cli "$built/prefix"
    # Not the C tests, which fork their ranks: qemu 7.2 cannot start a thread in such a child.
    for example in all_reduce overlap; do
        aarch64-linux-gnu-gcc "examples/c/$example.c" -I"$built/prefix/include" -L"$built/prefix/lib" \
            "-Wl,-rpath,$built/prefix/lib" -lccl -o "$built/$example"
        timeout 600 "$TARGET/debug/oxccl" run -n 2 -- "${qemu[@]}" "$built/$example"
    done
    cargo test --locked --target $triple -p oxccl-cpu --tests
}

need_mpi_to_build() {
    need libopenmpi-dev libclang-dev
    export MPICC=mpicc.openmpi
}

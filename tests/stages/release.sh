# shellcheck shell=bash
# What users and packagers get. `reproducible` and `aarch64` run only when they are named.

stage_features() {
    local packages=(oxccl oxccl-c oxccl-cli) features feature
    need_mpi_to_build
    need_minimum_rust
    features=$(features_in "${packages[@]}")
    for feature in '' $features; do
        compiles --no-default-features --features "$feature" "${packages[@]/#/--package=}"
    done
    compiles --all-features "${packages[@]/#/--package=}"
}

stage_archives() {
    need_system g++ g++
    need_system readelf binutils
    need_system python3 python3
    need_conda_prefix libgcc lib/libgcc_s.so.1 libgcc
    tests/suites/release/audit.sh
    tests/suites/release/archives.sh "$TOOLS/conda/libgcc/lib"
}

stage_crates() {
    [[ -e .git ]] || missing "a git checkout"
    need_mpi_to_build
    tests/suites/release/crates.sh
}

stage_reproducible() {
    [[ -e .git ]] || missing "a git checkout"
    unshare --map-root-user --net true || missing "leave to make namespaces"
    tests/suites/release/reproducible.sh
}

stage_aarch64() {
    local triple=aarch64-unknown-linux-gnu qemu=(qemu-aarch64 -L /usr/aarch64-linux-gnu) built example
    built=$TARGET/$triple/debug
    need_system qemu-aarch64 qemu-user
    need_package gcc-aarch64-linux-gnu libc6-dev-arm64-cross
    cargo build --locked --bins
    if [[ ! -d $(rustc --print target-libdir --target $triple) ]] && ! rustup target add $triple; then
        echo "Building the standard library for $triple from its source."
        need_conda_rust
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

# compiles CARGO-OPTION...: with no warning.
compiles() {
    local said
    echo "cargo check $*"
    said=$(cargo check --locked --quiet "$@" 2>&1) && [[ -z $said ]] || die "$said"
}

# features_in PACKAGE...
features_in() {
    cargo metadata --locked --no-deps --format-version 1 | python3 -c '
import json, sys
packages = [each for each in json.load(sys.stdin)["packages"] if each["name"] in sys.argv]
print(*sorted({feature for each in packages for feature in each["features"]} - {"default"}))' "$@"
}

need_mpi_to_build() {
    need_package libopenmpi-dev libclang-dev
    export MPICC=mpicc.openmpi
}

minimum_rust() {
    sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml
}

need_minimum_rust() {
    [[ $(rustc --version) == "rustc $(minimum_rust)."* ]] || need_conda_rust
}

need_conda_rust() {
    local name
    name=rust-$(minimum_rust)
    need_conda_prefix "$name" lib/rustlib/src "rust=$(minimum_rust)" "rust-src=$(minimum_rust)"
    PATH=$TOOLS/conda/$name/bin:$PATH
}

# need_conda_prefix NAME FILE-IN-IT PACKAGE...
need_conda_prefix() {
    [[ -e $TOOLS/conda/$1/$2 ]] ||
        micromamba create --yes --quiet --prefix "$TOOLS/conda/$1" --channel conda-forge "${@:3}" ||
        missing "micromamba, and ${*:3} from conda-forge"
}

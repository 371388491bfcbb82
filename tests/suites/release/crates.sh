#!/usr/bin/env bash
# Uses the crates as Rust programmers do: by git URL, through `cargo install`, and as packages.
set -euo pipefail
# shellcheck source=tests/suites/release/support.sh
source "$(dirname "$0")/support.sh"

# Cargo keeps each repository and package that it has seen, and would take an old one for this one.
forget_our_crates() {
    rm -rf "$target"/{package,"$CARGO_BUILD_TARGET"/debug/.fingerprint/oxccl*} \
        "${CARGO_HOME:-$HOME/.cargo}"/{git/{db,checkouts}/"$name"-*,registry/{cache,src}/-*/oxccl*}
}

test_a_dependent_program() {
    mkdir -p program/src
    cp "$ROOT/examples/all_reduce.rs" program/src/main.rs
    # For the versions that are already built.
    cp "$name"/Cargo.lock program/
    printf '%s\n' '[package]' 'name = "program"' 'edition = "2024"' '[dependencies]' \
        "oxccl = { git = \"$url\" }" >program/Cargo.toml
    (cd program && cargo build)
    timeout 120 installed/bin/oxccl run -n 2 -- "$target/$CARGO_BUILD_TARGET/debug/program"
}

test_cargo_install() {
    cargo install --locked --debug --git "$url" --root installed oxccl-cli \
        --config profile.dev.package.oxccl-cpu.opt-level=0
    contains "$(installed/bin/oxccl info)" "^oxccl $version \(commit ${commit:0:12}\)"
    benchmarks installed/bin/oxccl
}

test_packages() {
    local package
    (cd "$name" && cargo package --locked --workspace --exclude oxccl-testkit --exclude oxccl-tests)
    for package in "$target"/package/*.crate; do
        [[ $(tar --extract --to-stdout --wildcards --file "$package" '*/Cargo.toml') != *'publish = false'* ]] ||
            continue
        tar --list --wildcards --file "$package" '*/LICENSE' >/dev/null ||
            fail "${package##*/} has no licence: put a link to LICENSE beside its Cargo.toml"
    done
    contains "$("$target/$CARGO_BUILD_TARGET/debug/oxccl" info)" "commit ${commit:0:12}"
}

test_a_new_version() (
    cd "$name" || exit
    refuses usage: install/version.sh --set 1.2
    install/version.sh --set 31.41.59
    contains "$(install/version.sh)" '^31\.41\.59$'
    contains "$(cargo pkgid --locked -p oxccl-c)" '31\.41\.59$'
    contains "$(echo OXCCL_{MAJOR,MINOR,PATCH,VERSION_STRING} | cc -E -P -include bindings/c/include/oxccl.h -)" \
        '^31 41 59 "31\.41\.59"$'
    install/version.sh --set "$version"
    git diff --exit-code || fail "a copy of the version differs from Cargo.toml"
)

name=oxccl-under-test-$$
commit_copy "$name"
url=file://$scratch/$name commit=$(git -C "$name" rev-parse HEAD)
# Naming the target keeps these programs apart from those of the checkout, and still shares its macros.
CARGO_BUILD_TARGET=$(rustc --print host-tuple)
export CARGO_BUILD_TARGET CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_INCREMENTAL=0
forget_our_crates
trap 'forget_our_crates; rm -rf "$scratch"' EXIT

test_a_new_version
test_cargo_install
test_a_dependent_program
test_packages

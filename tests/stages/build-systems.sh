# shellcheck shell=bash
# The prefix and the source, through CMake, pkg-config and the shells.

stage_cmake() {
    need bats binutils clang cmake dash g++ make ninja-build pkgconf zsh libopenmpi-dev
    if [[ $(uname -m) == aarch64 ]]; then need gcc-x86-64-linux-gnu; else need gcc-aarch64-linux-gnu; fi
    bats --timing tests/suites/build-systems
}

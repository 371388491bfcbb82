# shellcheck shell=bash
# The prefix and the source, through CMake, pkg-config and the shells.

stage_cmake() {
    local tool cross=aarch64
    [[ $(uname -m) != aarch64 ]] || cross=x86_64
    for tool in cmake make clang g++ dash zsh; do need_system "$tool" "$tool"; done
    need_system ninja ninja-build
    need_system pkg-config pkgconf
    need_system readelf binutils
    need_system "$cross-linux-gnu-gcc" "gcc-${cross/_/-}-linux-gnu"
    need_package libopenmpi-dev
    tests/suites/build-systems/run.sh
}

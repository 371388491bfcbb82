# shellcheck shell=bash
# The installed library, as its users find it.

stage_installed() {
    need_system g++ g++
    need_system readelf binutils
    tests/installed.sh
}

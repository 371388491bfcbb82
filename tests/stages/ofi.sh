# shellcheck shell=bash
# The libfabric transport, on two versions and several providers.

stage_ofi() {
    local new=$TOOLS/libfabric
    grep -qs ' lo$' /proc/net/if_inet6 || missing "IPv6 on the loopback interface"
    need libfabric libfabric-2
    build_strict_libfabric

    cargo test --locked --lib -- --ignored sys::tests::
    # Not every build comes with its headers.
    [[ ! -f $new/include/rdma/fabric.h ]] ||
        TEST_OFI_INCLUDE=$new/include cargo test --locked --lib -- --ignored sys::tests::
    # The suite takes every number of ranks once. What differs between providers shows with few.
    test_ofi tcp "$new/lib" "libfabric 2."
    export TEST_SIZES=${TEST_SIZES:-3}
    test_ofi tcp "" "libfabric "
    test_ofi shm "" "libfabric "
    test_ofi shm "$new/lib" "libfabric 2."
    test_ofi sockets "$new/lib" "libfabric 2."
    TEST_OFI_REGISTER=1 test_ofi tcp "$new/lib" "registered memory"
    test_ofi tcp "$TARGET/strict-libfabric" "registered memory"
    FI_PROVIDER=tcp LD_LIBRARY_PATH=$TARGET/strict-libfabric cargo test --locked --quiet --test ofi -- --ignored registration::
    # How many descriptors a provider needs is its own affair.
    FI_PROVIDER=tcp LD_LIBRARY_PATH=$new/lib TEST_SET_UPS=ofi \
        cargo test --locked --quiet --test faults -- --skip descriptor
}

# test_ofi PROVIDER LIBRARY-FOLDER PART-OF-THE-DESCRIPTION: the transport alone, then the conformance suite.
test_ofi() (
    echo "$1 from ${2:-the system}${TEST_OFI_REGISTER:+, registering}"
    export FI_PROVIDER=$1 LD_LIBRARY_PATH=$2 TEST_OFI_EXPECT=$3
    # With its default buffer, the sockets provider can deadlock: see docs/networks.md.
    export FI_SOCKETS_MAX_BUF_SZ=4194304
    timeout 900 cargo test --locked --quiet --test ofi -- --ignored --skip ipv6 --skip registration::
    # That provider has no IP addresses.
    [[ $1 == shm ]] || cargo test --locked --quiet --test ofi -- --ignored ipv6
    cargo test --locked --quiet --test conformance -- --ignored over_ofi::
)

build_strict_libfabric() {
    wrap_libfabric_2 strict.c "$TARGET/strict-libfabric"
}

# wrap_libfabric_2 SOURCE FOLDER
wrap_libfabric_2() {
    mkdir -p "$2"
    cc -Wall -Wextra -Werror -O1 -shared -fPIC "-DREAL_LIBRARY=\"$TOOLS/libfabric/lib/libfabric.so.1\"" "backends/ofi/tests/$1" \
        -Wl,--version-script=backends/ofi/tests/strict.map -o "$2/libfabric.so.1"
}

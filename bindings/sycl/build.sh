#!/usr/bin/env bash
# Builds LIBDIR/liboxccl-sycl.so.N for the libsycl.so.N of SYCL_ROOT, and for that of CMPLR_ROOT.
set -euo pipefail
if (($# != 1)) || [[ -z $1 || $1 == -* ]]; then
    echo "usage: [SYCL_ROOT=FOLDER] [CXX=COMPILER] $0 LIBDIR" >&2
    exit 2
fi
here=$(dirname "$(realpath "$0")") libdir=$1 built=''
read -ra compiler <<<"${CXX:-c++}"

die() {
    echo "$0: $*" >&2
    exit 1
}

# build ROOT
build() {
    local library bridge
    # Packages without development files have no libsycl.so.
    library=$(find "$1"/lib{,64}/ -maxdepth 1 -regex '.*/libsycl\.so\.[0-9]+' 2>/dev/null | sort -V | tail -1) || true
    [[ -n $library ]] || die "$1 has SYCL's headers, but no lib/libsycl.so.N"
    bridge=liboxccl-sycl.so.${library##*.}
    [[ $built != "$bridge" ]] || return 0
    command -v "${compiler[0]}" >/dev/null || die "the SYCL bridge needs a C++ compiler: install g++, or set CXX"
    mkdir -p -- "$libdir"
    # It is renamed into place, since a running program may have the old one mapped.
    partial=$libdir/.$bridge.$$
    trap 'rm -f -- "$partial"' EXIT
    # No run path: it is loaded only where the program has already loaded libsycl.
    "${compiler[@]}" -std=c++17 -O1 -Wall -Wextra -s -shared -fPIC -fvisibility=hidden -fvisibility-inlines-hidden \
        -DSYCL_DISABLE_FSYCL_SYCLHPP_WARNING -DCL_TARGET_OPENCL_VERSION=300 -isystem "$1/include" \
        -isystem "$1/include/sycl" "$here/bridge.cpp" "$library" -ldl "-Wl,-soname,$bridge" -o "$partial"
    chmod 755 -- "$partial"
    mv -f -- "$partial" "$libdir/$bridge"
    built=$bridge
    echo "Built the SYCL bridge $libdir/$bridge"
}

for root in "${SYCL_ROOT:-}" "${CMPLR_ROOT:-}"; do
    if [[ -n $root && -f $root/include/sycl/sycl.hpp ]]; then
        build "$root"
    fi
done
[[ -n $built ]] || echo "The SYCL bridge is not built: neither SYCL_ROOT nor CMPLR_ROOT has include/sycl/sycl.hpp."

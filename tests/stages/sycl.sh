# shellcheck shell=bash
# The SYCL bridge, under Intel's SYCL runtime.

# Puts DPC++, Intel's OpenCL for CPUs, and a recent Level Zero loader, in $SYCL.
need_sycl() {
    local packages=(dpcpp_impl_linux-64=2025.3.2 intel-opencl-rt=2025.3.2 level-zero=1.33)
    SYCL=$TOOLS/sycl
    [[ -f $SYCL/installed && $(<"$SYCL/installed") == "${packages[*]}" ]] && return
    [[ $(uname -m) == x86_64 ]] || missing "an x86-64 machine, for Intel's runtimes"
    command -v micromamba >/dev/null || missing "micromamba, to install DPC++ with"
    rm -rf "$SYCL"
    micromamba create --yes --quiet --prefix "$SYCL" --channel conda-forge "${packages[@]}" ||
        missing "${packages[*]} from conda-forge"
    echo "${packages[*]}" >"$SYCL/installed"
}

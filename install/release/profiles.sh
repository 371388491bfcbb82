# shellcheck shell=bash disable=SC2034 # The scripts that source this use them.
# What each profile holds, and what it must keep to.

readonly PROFILES=(full cpu) OLDEST_GLIBC=2.28

# The most bytes in the stripped library.
declare -rA BUDGET=([full]=2300000 [cpu]=1700000)

# The same for those in lib/oxccl, which come with CUDA.
declare -rA NCCL_BUDGET=([libnccl.so.2]=2070000 [libnccl-net.so]=320000)

# A profile has the default features but for these, so a new backend joins `full` by itself.
declare -rA LEFT_OUT=([full]='' [cpu]='level-zero opencl cuda rayon encryption')

has_nccl() {
    [[ " ${LEFT_OUT[$1]} " != *" cuda "* ]]
}

# Prints its sysroot, which it installs if need be.
oldest_glibc() {
    local machine prefix=$ROOT/.tools/glibc-$OLDEST_GLIBC
    machine=$(uname -m)
    [[ -d $prefix/$machine-conda-linux-gnu ]] || micromamba create --yes --quiet --prefix "$prefix" \
        --channel conda-forge "sysroot_linux-${machine#x86_}=$OLDEST_GLIBC" >&2 || return
    echo "$prefix/$machine-conda-linux-gnu/sysroot"
}

# default_features MANIFEST: one a line.
default_features() {
    awk '/^default = /, /\]/' "$1" | tr '"' '\n' | awk '/^[a-z][a-z0-9_-]*$/'
}

# features_of PROFILE: those of the library and the command, as Cargo's --features takes them.
features_of() {
    local package feature
    for package in oxccl-c:bindings/c oxccl-cli:cli; do
        for feature in $(default_features "$ROOT/${package#*:}/Cargo.toml"); do
            [[ " ${LEFT_OUT[$1]} " == *" $feature "* ]] || echo "${package%:*}/$feature"
        done
    done | paste -sd ,
}

#!/bin/sh
# Compiles reduce.cl to SPIR-V, into the given folder or else beside it.
# Needs Debian's clang-15, llvm-spirv-15 and spirv-tools.
set -eu

out=$(cd "${1:-$(dirname "$0")}" && pwd)
cd "$(dirname "$0")"

# The driver optimises and inlines. Doing so here would only make the module larger.
compile() {
    module=$out/$1.spv
    shift
    clang-15 -c -target spir64 -cl-std=CL1.2 -Xclang -finclude-default-header -emit-llvm \
        -Oz -Wall -Werror "$@" -o "$module.bc" reduce.cl
    llvm-spirv-15 --spirv-max-version=1.2 --spirv-fp-contract=off -o "$module" "$module.bc"
    rm "$module.bc"
    spirv-val "$module"
}

compile reduce
compile reduce_f64 -DF64

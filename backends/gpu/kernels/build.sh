#!/bin/sh
# Compiles kernels.cl to PTX and to SPIR-V, into the given folder or else beside it.
# Needs Debian's clang-15, llvm-15, llvm-spirv-15 and spirv-tools.
set -eu

out=$(cd "${1:-$(dirname "$0")}" && pwd)
cd "$(dirname "$0")"

compile() {
    clang-15 -Xclang -finclude-default-header -ffp-contract=off -fno-strict-aliasing -Wall -Werror "$@" kernels.cl
}

# The driver compiles it for any GPU from Volta on. Two blocks must fit a multiprocessor, which OpenCL C cannot say.
compile -S -target nvptx64-nvidia-nvcl -march=sm_70 -Xclang -target-feature -Xclang +ptx63 -nogpulib -cl-std=CL1.2 \
    -cl-fp32-correctly-rounded-divide-sqrt -O2 -fno-verbose-asm -o "$out/kernels.s"
sed -E -e 's| *//.*||; s/^\s+//; s/\s+/ /g; s/, /,/g; s/[$]L__BB/L/; /^$/d' \
    -e 's/,texmode_independent//; s/^\.entry/.visible &/; s/^\.visible \.visible/.visible/' \
    -e '/\.entry/,/^\)/s/^\)$/) .maxntid 256 .minnctapersm 2/' "$out/kernels.s" >"$out/kernels.ptx"
rm "$out/kernels.s"

# The driver inlines and optimises. LLVM's whole pipeline would make the module larger, and invalid for the translator.
compile -c -target spir64 -cl-std=CL2.0 -emit-llvm -O1 -Xclang -disable-llvm-passes -Xclang -disable-lifetime-markers \
    -o "$out/kernels.bc"
opt-15 -passes='function(sroa,early-cse,instsimplify,adce),globaldce' -S -o "$out/kernels.ll" "$out/kernels.bc"
# Every access to global memory becomes nontemporal, which bypasses the caches of Intel's GPUs, and volatile, since
# their compiler loses that hint when it merges accesses. OpenCL C cannot say both.
sed -E '/^  (%[^ ]+ = load|store) .* addrspace\(1\)\* [^ ]+, align /{
    s/(load|store)( volatile)? /\1 volatile /
    s/$/, !nontemporal !{i32 1}/
}' "$out/kernels.ll" | llvm-as-15 -o "$out/kernels.bc"
llvm-spirv-15 --spirv-max-version=1.2 --spirv-fp-contract=off -o "$out/kernels.spv" "$out/kernels.bc"
rm "$out/kernels.ll" "$out/kernels.bc"
spirv-val "$out/kernels.spv"

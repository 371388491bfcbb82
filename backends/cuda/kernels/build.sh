#!/bin/sh
# Compiles worker.cl to PTX, into the given folder or else beside it. Needs Debian's clang-15.
set -eu

out=$(cd "${1:-$(dirname "$0")}" && pwd)
cd "$(dirname "$0")"

# The driver compiles it for any GPU from Volta on. `serve` has 1,024 threads a block, and so may use only
# so many registers, which OpenCL C cannot say.
clang-15 -S -target nvptx64-nvidia-nvcl -march=sm_70 -Xclang -target-feature -Xclang +ptx63 -nogpulib \
    -cl-std=CL1.2 -Xclang -finclude-default-header -cl-fp32-correctly-rounded-divide-sqrt -ffp-contract=off \
    -Os -fno-verbose-asm -Wall -Wno-sometimes-uninitialized -Werror -o "$out/worker.s" worker.cl
sed -E -e 's| *//.*||; s/^\s+//; s/\s+/ /g; s/, /,/g; s/[$]L__BB/L/; /^$/d' \
    -e 's/,texmode_independent//; s/^\.entry/.visible &/' \
    -e '/\.entry serve/,/^\)/s/^\)$/) .maxntid 1024/' "$out/worker.s" >"$out/worker.ptx"
rm "$out/worker.s"

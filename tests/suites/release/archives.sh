#!/usr/bin/env bash
# Builds the archive of each profile, which audits it, and uses it as someone who downloaded it would.
set -euo pipefail
# shellcheck source=tests/suites/release/support.sh
source "$(dirname "$0")/support.sh"

check_contents() {
    local file
    for file in LICENSE dependencies/{rust/COPYRIGHT-library.html,libc-*/LICENSE-MIT,clap-*/LICENSE-MIT}; do
        compgen -G "$prefix/share/licenses/oxccl/$file" >/dev/null || fail "there is no licence $file"
    done
    # Such a path would make the bytes depend on where they were built.
    ! grep -rlaF -e "$ROOT/" -e "${CARGO_HOME:-$HOME/.cargo}/" "$prefix"/{bin,lib} ||
        fail "those files name a folder of this machine"
}

check_backends() {
    local backend has_code
    for backend in ofi level-zero opencl; do
        has_code='[1-9]'
        [[ $profile == full || $backend == ofi ]] || has_code=0
        contains "$(<"my archives/$name-audit.json")" "^ *\"$backend\": $has_code"
    done
}

check_command() {
    local info commit
    info=$("$prefix/bin/oxccl" info)
    contains "$info" "^oxccl $version"
    if [[ -e $ROOT/.git ]]; then
        commit=$(git -C "$ROOT" rev-parse HEAD)
        contains "$info" "commit ${commit:0:12}"
    fi
    benchmarks "$prefix/bin/oxccl"
}

check_c_programs() {
    local header source flags=(-pedantic -Wall -Wextra -Werror -I"$prefix/include")
    for header in oneapi/ccl.h oneapi/ccl/v2/types.h oxccl.h; do
        echo "#include <$header>" | cc -std=c99 "${flags[@]}" -fsyntax-only -x c -
        echo "#include <$header>" | c++ -std=c++11 "${flags[@]}" -fsyntax-only -x c++ -
    done
    for source in "$ROOT"/examples/c/*.c; do
        cc -std=c99 "${flags[@]}" "$source" -o as-c "${link[@]}"
        c++ -std=c++11 "${flags[@]}" -x c++ "$source" -o as-c++ "${link[@]}"
        timeout 120 ./as-c++
        timeout 120 "$prefix/bin/oxccl" run -n 3 -- ./as-c
        [[ $source != */survive.c ]] ||
            prints "rank 1 of 2 has finished" timeout 120 "$prefix/bin/oxccl" run -n 3 --keep-going -- ./as-c 0
    done
}

check_nccl() {
    local folder=$prefix/lib/oxccl flags=(-pedantic -Wall -Wextra -Werror -I"$prefix/include/oxccl")
    if ! has_nccl "$profile"; then
        [[ -z $(find "$prefix" -name '*nccl*') ]] || fail "the profile $profile has files for NCCL"
        return
    fi
    [[ -f $folder/libnccl-net.so && -f $folder/.debug/libnccl.so.2.debug ]] || fail "$folder lacks a file"
    echo "#include <nccl.h>" | c++ -std=c++11 "${flags[@]}" -fsyntax-only -x c++ -
    cc -std=c99 -D_GNU_SOURCE "${flags[@]}" "$ROOT/bindings/nccl/tests/programs/collectives.c" -o with-nccl \
        -L"$folder" "-Wl,-rpath,$folder" -lnccl
    timeout 120 ./with-nccl
}

check_panics() {
    local addresses
    cc -I"$prefix/include" "$ROOT/tests/suites/release/panic.c" -o static "$prefix/lib/libccl.a" -lpthread -ldl -lm
    prints 'a bug in oxccl' timeout 120 ./static
    cc -I"$prefix/include" "$ROOT/tests/suites/release/panic.c" -o shared "${link[@]}"
    prints 'a bug in oxccl' bash -c 'RUST_BACKTRACE=1 exec timeout 120 ./shared 2>backtrace'
    mapfile -t addresses < <(sed -n 's/.*libccl.so.2(+\(0x[0-9a-f]*\)).*/\1/p' backtrace)
    contains "$(addr2line --inlines --exe "$prefix/lib/libccl.so.2.0" "${addresses[@]}" </dev/null)" \
        '^/oxccl/src/.*\.rs:[1-9]'
}

check_oldest_glibc() {
    local sysroot old
    sysroot=$(oldest_glibc)
    # The system's libgcc_s may need the system's glibc.
    old=("$sysroot"/lib64/ld-linux*.so.? --library-path "$sysroot/lib64:$old_libgcc:$prefix/lib")
    cc --sysroot="$sysroot" -{B,L}"$sysroot/usr/lib64" -I"$prefix/include" "$ROOT/examples/c/all_reduce.c" \
        -o for-old "${link[@]}" -Wl,--allow-shlib-undefined
    contains "$("${old[@]}" --list ./for-old)" "libc.so.6 => $sysroot/"
    timeout 120 "$prefix/bin/oxccl" run -n 2 -- "${old[@]}" ./for-old
    prints "^oxccl $version" "${old[@]}" "$prefix/bin/oxccl" info
}

old_libgcc=${1:?usage: archives.sh FOLDER-OF-A-LIBGCC-FOR-OLD-GLIBC}
refuses "what is 'gpu'" "$ROOT/install/release.sh" gpu
refuses 'out needs a folder' "$ROOT/install/release.sh" cpu --out
refuses 'is not a sysroot' "$ROOT/install/release.sh" cpu --out=. --sysroot .

"$ROOT/install/release.sh" --out "my archives" "${PROFILES[@]}"
(cd "my archives" && sha256sum --check --strict SHA256SUMS)
for profile in "${PROFILES[@]}"; do
    name=oxccl-$version-$profile-$(uname -m)-linux
    prefix="$scratch/my archives/$name"
    link=(-L"$prefix/lib" "-Wl,-rpath,$prefix/lib,--as-needed" -lccl)
    for archive in "$name"{,-debug}.tar.gz; do
        contains "$(<"my archives/SHA256SUMS")" " $archive$"
        tar --extract --directory "my archives" --file "my archives/$archive"
    done
    check_contents
    check_backends
    check_command
    check_c_programs
    check_nccl
    check_panics
    check_oldest_glibc
done

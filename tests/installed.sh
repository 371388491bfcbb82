#!/usr/bin/env bash
# Installs into a fresh prefix, and uses the result as a C or C++ programmer would.
set -euo pipefail

readonly MAX_LIBRARY_BYTES=1000000

fail() {
    echo "tests/installed.sh: $*" >&2
    exit 1
}

# dynamic TAG: the library's entries with that tag, one a line.
dynamic() {
    LC_ALL=C readelf --dynamic "$library" | sed -n "s/.*($1).*\[\(.*\)\]/\1/p"
}

root=$(realpath "$(dirname "$0")/..")
[[ -z ${CARGO_TARGET_DIR:-} ]] || CARGO_TARGET_DIR=$(realpath -m "$CARGO_TARGET_DIR")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
prefix="$scratch/my prefix"
library=$prefix/lib/libccl.so.2

for arguments in "" --prefix "a b"; do
    # shellcheck disable=SC2086 # None, one and two words.
    if "$root/install/install.sh" $arguments 2>usage; then fail "install.sh accepted '$arguments'"; fi
    grep -q usage: usage || fail "install.sh gave no usage for '$arguments'"
done
"$root/install/install.sh" "my prefix"
"$root/install/install.sh" "$prefix/" # over the first

for name in libccl.so libccl.so.2.0; do
    [[ $prefix/lib/$name -ef $library ]] || fail "$name is not libccl.so.2"
done
bytes=$(stat -L -c %s "$library")
echo "libccl.so.2 has $bytes bytes"
# Before glibc 2.36 the linker cannot pack relocations, and the limit leaves their table out.
if [[ $(readelf --dynamic "$library") != *RELR* ]]; then
    bytes=$((bytes - $(size -A "$library" | awk '$1 == ".rela.dyn" { print $2 }')))
fi
((bytes < MAX_LIBRARY_BYTES)) || fail "the library must have under $MAX_LIBRARY_BYTES"
[[ $(dynamic SONAME) == libccl.so.2 ]] || fail "the SONAME is '$(dynamic SONAME)'"
for needed in $(dynamic NEEDED); do
    [[ $needed =~ ^(lib(c|m|dl|rt|pthread|gcc_s)\.so|ld-linux) ]] || fail "the library needs $needed"
done

flags=(-pedantic -Wall -Wextra -Werror -I"$prefix/include")
link=(-L"$prefix/lib" "-Wl,-rpath,$prefix/lib,--as-needed" -lccl)
for header in oneapi/ccl.h oneapi/ccl/v2/types.h oxccl.h; do
    echo "#include <$header>" | cc -std=c99 "${flags[@]}" -fsyntax-only -x c -
    echo "#include <$header>" | c++ -std=c++11 "${flags[@]}" -fsyntax-only -x c++ -
done
for source in "$root"/examples/c/*.c; do
    cc -std=c99 "${flags[@]}" "$source" -o as-c "${link[@]}"
    c++ -std=c++11 "${flags[@]}" -x c++ "$source" -o as-c++ "${link[@]}"
    timeout 120 ./as-c++
    timeout 120 "$prefix/bin/oxccl" run -n 3 -- ./as-c
done

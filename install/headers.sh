#!/usr/bin/env bash
# Installs the headers, with the forwarders of the dlopen mode, which it makes from them. It needs no Rust.
set -euo pipefail
# shellcheck source=install/files.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/files.sh"

readonly USAGE="usage: install/headers.sh [--without-cpp] FOLDER"

# files FOLDER: the paths of those below it, from there.
files() {
    find "$1" -type f \( -name '*.h' -o -name '*.hpp' \) -printf '%P\n'
}

# A header that declares functions ends by including their forwarders.
install_c_header() {
    local header=$1 source=$ROOT/bindings/c/include/$1 name=${1//\//_} guard path
    guard=OXCCL_DLOPEN_${name//[^A-Za-z0-9]/_}
    awk -v guard="${guard^^}" -f "$ROOT/bindings/c/dlopen/forwarders.awk" "$source" >"$SCRATCH/forwarders"
    cat "$source" >"$SCRATCH/header"
    if [[ -s $SCRATCH/forwarders ]]; then
        place 644 "$SCRATCH/forwarders" "$folder/oxccl/dlopen/$name"
        path=$(realpath -ms --relative-to "$(dirname "/$header")" "/oxccl/dlopen/$name")
        printf '\n#ifdef OXCCL_DLOPEN\n#include "%s"\n#endif\n' "$path" >>"$SCRATCH/header"
    fi
    place 644 "$SCRATCH/header" "$folder/$header"
}

cpp=$ROOT/bindings/cpp/include
[[ ${1:-} != --without-cpp ]] || { cpp= && shift; }
[[ $# == 1 && $1 == [!-]* ]] || die "$USAGE"
folder=$1

files "$ROOT/bindings/c/include" | while read -r header; do
    install_c_header "$header"
done
place 644 "$ROOT/bindings/c/dlopen/loader.h" "$folder/oxccl/dlopen/loader.h"
if [[ -n $cpp ]]; then
    files "$cpp" | while read -r header; do
        place 644 "$cpp/$header" "$folder/$header"
    done
fi

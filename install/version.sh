#!/usr/bin/env bash
# Prints oxccl's version, or sets it. Its source is [workspace.package] in Cargo.toml.
set -euo pipefail
cd "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/.."

readonly USAGE="usage: install/version.sh [--set MAJOR.MINOR.PATCH]"
readonly NUMBER='(0|[1-9][0-9]*)'

# Cargo cannot inherit the version of a dependency, and the header is used straight from the checkout.
set_version() {
    local version=$1.$2.$3
    sed -i "/^\[workspace\.package\]/,/^\[/s/^version = .*/version = \"$version\"/" Cargo.toml
    find . \( -name target -o -name vendor -o -name '.?*' \) -prune -o -name Cargo.toml -exec \
        sed -Ei "/^oxccl[a-z0-9-]* = .*path = /s/version = \"[^\"]*\"/version = \"=$version\"/" {} +
    sed -Ei -e "s/^(#define OXCCL_MAJOR) .*/\1 $1/; s/^(#define OXCCL_MINOR) .*/\1 $2/" \
        -e "s/^(#define OXCCL_PATCH) .*/\1 $3/; s/^(#define OXCCL_VERSION_STRING) .*/\1 \"$version\"/" \
        bindings/c/include/oxccl.h
    cargo update --quiet --workspace
}

if (($# == 0)); then
    sed -n '/^\[workspace\.package\]/,/^\[/s/^version = "\(.*\)"/\1/p' Cargo.toml
elif [[ $* =~ ^--set[\ =]v?$NUMBER\.$NUMBER\.$NUMBER$ ]]; then
    set_version "${BASH_REMATCH[@]:1}"
elif [[ $* == -h || $* == --help ]]; then
    echo "$USAGE"
else
    echo "$USAGE" >&2
    exit 1
fi

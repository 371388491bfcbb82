#!/usr/bin/env bash
# Measures what each feature, LTO and stripping do to the library, and prints a table for docs/size.md.
set -euo pipefail
# shellcheck source=install/files.sh
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../files.sh"
# shellcheck source=install/release/profiles.sh
source "$ROOT/install/release/profiles.sh"
(($# == 0)) || die "usage: install/release/costs.sh"
cd "$ROOT"

readonly LIBRARY=${CARGO_TARGET_DIR:-target}/release/libccl.so

# stripped_bytes CARGO-OPTION...
stripped_bytes() {
    cargo build --quiet --locked --release -p oxccl-c "$@" && strip "$LIBRARY" -o "$SCRATCH/library" &&
        stat -c %s "$SCRATCH/library"
}

# row NAME BYTES [BYTES-TO-COMPARE-WITH]
row() {
    printf '| %s | %d | %s |\n' "$1" "$2" "${3:+$(printf %+d $(($2 - $3)))}" |
        sed -E ':more; s/([0-9])([0-9]{3})\b/\1,\2/; t more'
}

printf '%s\n' '| Build | Bytes | Change |' '|---|--:|--:|'
none=$(stripped_bytes --no-default-features)
row "No features" "$none"
for feature in $(default_features bindings/c/Cargo.toml); do
    bytes=$(stripped_bytes --no-default-features --features "$feature")
    row "… with \`$feature\` alone" "$bytes" "$none"
done
default=$(stripped_bytes)
row "The default features" "$default"
row "… not stripped" "$(stat -c %s "$LIBRARY")" "$default"
bytes=$(stripped_bytes --config profile.release.lto=false)
row "… without LTO" "$bytes" "$default"

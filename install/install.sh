#!/usr/bin/env bash
# Builds oxccl and installs lib/libccl.so.2, include/ and bin/oxccl under PREFIX.
set -euo pipefail

readonly USAGE="usage: install/install.sh PREFIX"

die() {
    echo "install.sh: $*" >&2
    exit 1
}

# place FILE DESTINATION: by renaming, so that programs that are running keep the old file.
place() {
    local staged=$2.new
    strip -o "$staged" "$1"
    chmod 755 "$staged"
    mv -fT "$staged" "$2"
}

case $#:${1:-} in
1:-h | 1:--help) echo "$USAGE" && exit ;;
1:[!-]*) ;;
*) die "$USAGE" ;;
esac
command -v cargo >/dev/null || die "cargo is not on the PATH: install Rust"
command -v strip >/dev/null || die "strip is not on the PATH: install binutils"

root=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
prefix=$(realpath -m "$1")
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
built=$target/${CARGO_BUILD_TARGET:+$CARGO_BUILD_TARGET/}release

# Before the build, which takes minutes.
umask 022
for folder in "$prefix"/{bin,lib,include}; do
    { mkdir -p "$folder" && [[ -w $folder ]]; } || die "cannot write to $folder"
done

# One at a time: built together, they would share features and the library would grow.
cd "$root"
for package in oxccl-c oxccl-cli; do
    cargo build --release --locked --target-dir "$target" -p "$package"
done

place "$built/libccl.so" "$prefix/lib/libccl.so.2.0"
ln -sfn libccl.so.2.0 "$prefix/lib/libccl.so.2"
ln -sfn libccl.so.2 "$prefix/lib/libccl.so"
place "$built/oxccl" "$prefix/bin/oxccl"
(cd bindings/c/include && find . -name '*.h' -print0) | while IFS= read -rd '' header; do
    install -D -m 644 "bindings/c/include/$header" "$prefix/include/$header"
done
echo "Installed oxccl in $prefix"

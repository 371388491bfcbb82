#!/usr/bin/env bash
# A checkout and its source archive, in different folders, give the same bytes. The second build has no
# .git, no crates but those of the archive, and no network.
set -euo pipefail
# shellcheck source=tests/release/support.sh
source "$(dirname "$0")/support.sh"

"$root/install/release.sh" --out first full source
mkdir -p "elsewhere/a longer path" empty
tar --extract --directory "elsewhere/a longer path" --file "first/oxccl-$version-source.tar.gz"
sysroots=("$root"/.tools/glibc-*/*/sysroot)

CARGO_HOME=$scratch/empty CARGO_TARGET_DIR=$scratch/elsewhere/target unshare --map-root-user --net \
    "elsewhere/a longer path/oxccl-$version/install/release.sh" --out second --sysroot "${sysroots[0]}" full
for archive in second/*.tar.gz; do
    cmp "$archive" "first/${archive#second/}"
done

"$root/install/release.sh" --out second source
cmp {first,second}/SHA256SUMS

#!/usr/bin/env bash
# A checkout and its source archive, in different folders, give the same bytes. The second build has no
# .git, no crates but those of the archive, and no network.
set -euo pipefail
# shellcheck source=tests/suites/release/support.sh
source "$(dirname "$0")/support.sh"

readonly UNPACKED="elsewhere/a longer path"
mkdir -p "$UNPACKED" empty
"$ROOT/install/release.sh" --out second source
tar --extract --directory "$UNPACKED" --file "second/oxccl-$version-source.tar.gz"
CARGO_HOME=$scratch/empty CARGO_TARGET_DIR=$scratch/elsewhere/target unshare --map-root-user --net \
    "$UNPACKED/oxccl-$version/install/release.sh" --out second --sysroot "$(oldest_glibc)" full

"$ROOT/install/release.sh" --out first full source
cat first/SHA256SUMS
diff {first,second}/SHA256SUMS || fail "the two builds differ"

# shellcheck shell=bash
# What these tests share. Each runs in a scratch folder, outside the checkout.

ROOT=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../../..")
target=$(realpath -m "${CARGO_TARGET_DIR:-$ROOT/target}")
version=$("$ROOT/install/version.sh")
scratch=$(mktemp -d)
# shellcheck disable=SC2034 # The tests use them.
readonly ROOT target version scratch
export CARGO_TARGET_DIR=$target LC_ALL=C
trap 'rm -rf "$scratch"' EXIT
cd "$scratch" || exit
# shellcheck source=install/release/profiles.sh
source "$ROOT/install/release/profiles.sh"

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# contains TEXT PATTERN: the pattern is an extended regular expression.
contains() {
    grep -qE -- "$2" <<<"$1" || fail "expected '$2' in:"$'\n'"$1"
}

# prints PATTERN COMMAND...: unlike `contains "$(COMMAND)"`, it also fails if the command does.
prints() {
    local said
    said=$("${@:2}") || fail "this failed with status $?: ${*:2}"$'\n'"$said"
    contains "$said" "$1"
}

# refuses PATTERN COMMAND...
refuses() {
    local said
    if said=$("${@:2}" 2>&1 >/dev/null); then fail "this should have failed: ${*:2}"; fi
    contains "$said" "$1"
}

# commit_copy FOLDER: a repository whose one commit is the working tree as it stands.
commit_copy() {
    mkdir -p "$1"
    git -C "$ROOT" ls-files -z --cached --others --exclude-standard |
        tar --create --directory "$ROOT" --null --ignore-failed-read --files-from - | tar --extract --directory "$1"
    git -C "$1" init --quiet
    git -C "$1" add --all
    git -C "$1" -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false commit --quiet -m Copy
}

# benchmarks OXCCL...: that command times, and checks, an all-reduce between two ranks.
benchmarks() {
    prints '^ +65536 +16384 +f32' timeout 300 "$@" bench -n 2 --maxbytes 64K --stepfactor 8192 --iters 3
}

# shellcheck shell=bash
# What install.sh and its helpers share.

ROOT=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
SCRATCH=$(mktemp -d)
# shellcheck disable=SC2034 # The scripts use it.
readonly ROOT SCRATCH
trap 'rm -rf "$SCRATCH"' EXIT
umask 022

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# place MODE FILE DESTINATION: by renaming, so that programs that are running keep the old file. One that
# is already right keeps its time, so that nothing is rebuilt for it.
place() {
    cmp -s "$2" "$3" && [[ $(stat -c %a "$3") == "$1" ]] && return
    install -D -m "$1" "$2" "$3.new"
    mv -fT "$3.new" "$3"
}

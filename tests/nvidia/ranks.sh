# shellcheck shell=bash
# Starts and reaps the two ranks of a job, for nccl.sh and plugin.sh.

# run_ranks LOG PATTERN... -- COMMAND [ARGUMENT...]
#
# Runs `COMMAND RANK FOLDER ARGUMENT...` for ranks 0 and 1, which meet in the new FOLDER, and writes to
# LOG-0.log and LOG-1.log. It fails if a rank does, or if a rank's log lacks one of the patterns.
run_ranks() {
    local log=$1 name=${1##*/} patterns=() ranks=() meeting rank pattern failed=0
    while shift && [[ $1 != -- ]]; do patterns+=("$1"); done
    meeting=$(mktemp -d)
    for rank in 0 1; do
        "$2" "$rank" "$meeting" "${@:3}" &>"$log-$rank.log" &
        ranks+=($!)
    done
    for rank in 0 1; do
        wait "${ranks[rank]}" || { echo "$name: rank $rank ended with status $?" && failed=1; }
        for pattern in "${patterns[@]}"; do
            grep -qE "$pattern" "$log-$rank.log" ||
                { echo "$name: the log of rank $rank lacks '$pattern'" && failed=1; }
        done
    done
    rm -r "$meeting"
    return "$failed"
}

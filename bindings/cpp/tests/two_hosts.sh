#!/usr/bin/env bash
# Runs job.cpp's program in two network namespaces: unshare --net two_hosts.sh PROGRAM PIPE
set -euo pipefail
program=$1 pipe=$2
unset OXCCL_IFACE

if [[ ${3:-} == second ]]; then
    ip link add near type veth peer name far netns "$PPID"
    ip address add 10.0.0.2/24 dev near
    ip link set near up
    exec "$program" 1 "$pipe"
fi

unshare --net "$0" "$program" "$pipe" second &
second=$!
trap 'kill "$second" 2>/dev/null || true' EXIT
until ip address add 10.0.0.1/24 dev far 2>/dev/null && ip link set far up; do
    kill -0 "$second"
    sleep 0.05
done
until [[ $(ip -brief link show far) == *" UP "* ]]; do sleep 0.05; done
"$program" 0 "$pipe"
wait "$second"

#!/usr/bin/env bash
# Starts the two set-ups of cache/server/ on loopback, runs a command, and stops them.
#   ci/servers.sh COMMAND...
# The command finds each server's credentials under $IPUBUILD_TEST_SERVERS.
set -euo pipefail
setups=$(cd "$(dirname "$0")/../cache/server" && pwd)
IPUBUILD_TEST_SERVERS=$(mktemp -d)
export IPUBUILD_TEST_SERVERS
servers=()
trap 'kill "${servers[@]}" 2> /dev/null || true; wait; rm -rf "$IPUBUILD_TEST_SERVERS"' EXIT

start() {
    local log=$IPUBUILD_TEST_SERVERS/$1.log
    "$setups/$1.sh" "$IPUBUILD_TEST_SERVERS/$1" "127.0.0.1:$2" > "$log" 2>&1 &
    servers+=($!)
    for _ in $(seq 240); do
        sleep 0.25
        kill -0 $! 2> /dev/null || break
        if (: < "/dev/tcp/127.0.0.1/$2") 2> /dev/null; then return; fi
    done
    cat "$log" >&2
    echo "$1 did not start." >&2
    exit 1
}

start nginx 18470
start seaweedfs 18480
"$@"

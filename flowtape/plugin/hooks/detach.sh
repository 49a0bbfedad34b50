#!/bin/sh
# Hands its input to `flowtape hook NAME` in the background, at a low priority, and returns.
exec >/dev/null 2>&1
home=${CLAUDE_CONFIG_DIR:-$HOME/.claude}
data=${CLAUDE_PLUGIN_DATA:-$home/plugins/data/flowtape-flowtape}
# Runs are owed from the first session on, even if flowtape itself is installed only later.
[ -e "$data/since" ] || (umask 077 && mkdir -p "$data" && : >>"$data/since")

# flowtape leaves the stamp when it owes nothing, so most sessions start no Python here.
may_have_missed() {
    [ -f "$data/caught-up" ] || return 0
    for file in "$data/runs" "$home"/projects/*/*/workflows/wf_*.json \
        "$home"/projects/*/*/subagents/workflows/wf_*/journal.jsonl; do
        [ "$file" -nt "$data/caught-up" ] && return 0
    done
    return 1
}

exec 3</dev/null
if [ "$1" = follow ]; then
    # A file, so that the input waits for a slow reader and bears the time of the hook.
    input=$(mktemp) || exit 0
    cat >"$input"
    exec 3<"$input"
    rm -f "$input"
fi

# The client's process group may be killed as a whole. macOS has no setsid command, so there
# flowtape leaves the group only once it has started.
trap '' HUP INT
export CLAUDE_PID="${CLAUDE_PID:-$PPID}"
{
    [ "$1" = follow ] || may_have_missed || exit
    setsid=$(command -v setsid) nice=$(command -v nice)
    exec ${setsid:+"$setsid"} ${nice:+"$nice" -n 5} "${CLAUDE_PLUGIN_OPTION_PROGRAM:-flowtape}" hook "$1"
} <&3 3<&- &

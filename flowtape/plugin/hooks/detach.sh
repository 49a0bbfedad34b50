#!/bin/sh
# Hands a hook's input to `flowtape hook NAME` in the background. The session never waits for
# Python, and nothing that flowtape prints or exits with can reach it.
exec 2>/dev/null
program=${CLAUDE_PLUGIN_OPTION_PROGRAM:-flowtape}
problem=${CLAUDE_PLUGIN_DATA:-/nonexistent}/problem.json

# A file, so that the input waits for a slow reader and bears the time of the hook.
input=$(mktemp) || exit 0
cat >"$input"
exec 3<"$input"
rm -f "$input"

if ! [ -x "$(command -v "$program")" ]; then
    [ "$1" = follow ] && echo '{"systemMessage": "flowtape was not found, so this run is not recorded yet. Install it, and run: flowtape setup claude"}'
    exit 0
fi

# What went wrong in the background since the last hook, ready to be shown.
[ -f "$problem" ] && cat "$problem" && rm -f "$problem"

# The client's process group may be killed as a whole. macOS has no setsid command, so there
# flowtape leaves the group only once it has started.
trap '' HUP INT
setsid=$(command -v setsid)
CLAUDE_PID=${CLAUDE_PID:-$PPID} ${setsid:+"$setsid"} "$program" hook "$1" <&3 3<&- >/dev/null &
exit 0

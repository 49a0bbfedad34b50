#!/bin/sh
# Hands a hook's input to `flowtape hook NAME` in the background. The session waits for Python
# only at a launch that the mod did not see, and no failure of flowtape's can reach it.
exec 2>/dev/null
program=${CLAUDE_PLUGIN_OPTION_PROGRAM:-flowtape}
problem=${CLAUDE_PLUGIN_DATA:-/nonexistent}/problem.json

# A file, so that the input waits for a slow reader and bears the time of the hook.
input=$(mktemp) || exit 0
cat >"$input"
exec 3<"$input"
# The mod names an input that it hands over itself, with variables that a hook is not given.
[ "${FLOWTAPE_MOD_STARTS%% *}" = "$1" ] && grep -qF -e "${FLOWTAPE_MOD_STARTS#* }" "$input"
is_left_to_mod=$(($? == 0))
# The mod names its session, since a client that is started from this one inherits the variable.
lacks_mod=0
[ "$1" = follow ] && grep -q '"session_id"' "$input" &&
    ! grep -qF -e "\"${FLOWTAPE_MOD_SESSION:-no session}\"" "$input" && lacks_mod=1
rm -f "$input"

if ! [ -x "$(command -v "$program")" ]; then
    [ "$1" = follow ] && echo '{"systemMessage": "flowtape was not found, so this run is not recorded yet. Install it, and run: flowtape setup claude"}'
    exit 0
fi

# The client's process group may be killed as a whole. macOS has no setsid command, so there
# flowtape leaves the group only once it has started.
start() {
    trap '' HUP INT
    setsid=$(command -v setsid)
    CLAUDE_PID=${CLAUDE_PID:-$PPID} ${setsid:+"$setsid"} "$program" hook "$1" <&3 3<&- >/dev/null &
}
[ "$is_left_to_mod" = 1 ] || start "$1"

# A hook gives one answer, so a problem waits for the next hook if there is a warning.
if [ "$lacks_mod" = 1 ] && warning=$("$program" hook uncapped </dev/null) && [ "$warning" != '{}' ]; then
    printf '%s\n' "$warning"
elif [ -f "$problem" ]; then
    # What went wrong in the background since the last hook, ready to be shown.
    cat "$problem" && rm -f "$problem"
fi
exit 0

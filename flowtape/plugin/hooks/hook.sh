#!/bin/sh
# The command hook. It tells the user what went wrong, and starts the recording if the mod did not.
# The session waits for it, so it never waits for flowtape.
exec 2>/dev/null
hooks=${0%/*}
problem=${CLAUDE_PLUGIN_DATA:-/nonexistent}/problem.json
input=$(cat)

# The mod names what it saw by id, since a client that is started from this one inherits the variable.
has_mod=
for seen in $FLOWTAPE_MOD_SAW; do
    case $1:$input in "${seen%%:*}":*\""${seen#*:}"\"*) has_mod=1 ;; esac
done
caps=
if ! [ "$has_mod" ]; then
    printf %s "$input" | CLAUDE_PID=${CLAUDE_PID:-$PPID} sh "$hooks/detach.sh" "$1"
    [ "$1" = follow ] && caps=$(sh "$hooks/caps.sh" | head -n 1)
fi

if ! [ -x "$(command -v "${CLAUDE_PLUGIN_OPTION_PROGRAM:-flowtape}")" ]; then
    [ "$1" = follow ] && echo '{"systemMessage": "flowtape was not found, so this run is not recorded yet. Install it, and run: flowtape setup claude"}'
    exit 0
fi

# A hook gives one answer, so a problem waits for the next hook if there is a warning.
if [ "$caps" ]; then
    warning="flowtape cannot keep your $caps on this workflow: Claude Code did not run its mod. Mods may be forbidden here, or Claude Code may be too old. Stop the run if it needs a cap, and use \`flowtape run\` or flowtape's MCP tools, which keep their own."
    printf '{"systemMessage": "%s", "hookSpecificOutput": {"hookEventName": "PostToolUse", "additionalContext": "Tell the user this. %s"}}\n' "$warning" "$warning"
elif [ -f "$problem" ]; then
    # What went wrong in the background since the last hook, ready to be shown.
    cat "$problem" && rm -f "$problem"
fi
exit 0

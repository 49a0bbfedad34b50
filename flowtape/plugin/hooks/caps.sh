#!/bin/sh
# Looks at the user's settings without Python, so that nobody waits for a cap that they do not have.
# Prints the names of the caps that seem to be set, and on a second line a stamp that changes with
# the settings. Prints nothing if there are none. Only `flowtape hook caps` says what they mean.
# Where platformdirs 4.6 and later put the settings.
case $XDG_CONFIG_HOME in
/*) folder=$XDG_CONFIG_HOME ;;
*) [ -d /System/Library ] && folder="${HOME:?}/Library/Application Support" || folder=${HOME:?}/.config ;;
esac
file=$folder/flowtape/flowtape.toml
if ! [ -f "$file" ]; then
    [ "$FLOWTAPE_MAX_COST$FLOWTAPE_MAX_AGENTS" ] || exit 0
    file=/dev/null
fi

LC_ALL=C awk '
    function note(name, value) { if (tolower(value) !~ /^[^a-z0-9#]*none/) is_set[name] = 1 }
    /^[^A-Za-z#]*\[/ { is_budget = /^[^A-Za-z]*mcp[^A-Za-z]/ }
    !is_budget && /^[^A-Za-z#]*max[-_](cost|agents)[^A-Za-z=]*=/ {
        note(/^[^=]*cost/ ? "cost" : "agents", substr($0, index($0, "=")))
    }
    END {
        if (ENVIRON["FLOWTAPE_MAX_COST"] != "") note("cost", ENVIRON["FLOWTAPE_MAX_COST"])
        if (ENVIRON["FLOWTAPE_MAX_AGENTS"] != "") note("agents", ENVIRON["FLOWTAPE_MAX_AGENTS"])
        both = is_set["cost"] && is_set["agents"] ? " and " : ""
        print (is_set["cost"] ? "max_cost" : "") both (is_set["agents"] ? "max_agents" : "")
    }
' "$file" || exit
sum=$(cksum <"$file") || exit
echo "$sum $FLOWTAPE_MAX_COST,$FLOWTAPE_MAX_AGENTS $folder"

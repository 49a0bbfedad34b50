#!/bin/sh
# Starts `flowtape mcp`. `claude -p` makes no request until a server has listed what it has, so those
# answers are first repeated from a file that flowtape wrote, and Python starts when nothing waits.
program=$(command -v "$1")
kept=${CLAUDE_PLUGIN_DATA:-/nonexistent}/opening$program
export FLOWTAPE_MCP_OPENING="$kept"
# An upgrade writes the program anew.
[ -x "$program" ] && [ -f "$kept" ] && [ "$kept" -nt "$program" ] || exec "$1" mcp

# A shell cannot parse JSON, so it fails for any request that could be read in two ways.
answer() {
    [ ${#request} -lt 2000 ] || return
    case $request in *\"id\"*\"id\"* | *\"method\"*\"method\"* | *\"cursor\"*) return 1 ;; esac
    method=${request#*\"method\":\"} protocol=${request#*/protocolVersion\":\"} id=${request#*\"id\":}
    asked="${protocol%%\"*} ${method%%\"*} " id=${id%%[,\}]*}
    case $id in
    \"*[!A-Za-z0-9_-]*\") return 1 ;;
    \"*\") ;;
    '' | 0?* | *[!0-9]*) return 1 ;;
    esac
    line=$(grep -F -e "$asked" "$kept")
    case $line in "$asked{"*) ;; *) return 1 ;; esac
    printf '{"jsonrpc":"2.0","id":%s,"result":%s}\n' "$id" "${line#"$asked"}"
}

# After a header, each line has a protocol's version, a method and its result. Each is asked once.
for _ in $(cut -s -d ' ' -f 2 "$kept"); do
    IFS= read -r request || exit 0
    answer && continue
    # This shell would wait for cat, and the client would not learn that the server had died.
    { printf '%s\n' "$request" && exec cat 2>/dev/null; } | { "$program" mcp || kill $$; }
    exit
done
# By then the client is waiting for the model, and Python takes no cpu from its start. It must not
# be much later: the server notes the project's limits before a model can have changed them.
sleep 0.3 <&- >&- 2>&- &
wait
exec "$program" mcp

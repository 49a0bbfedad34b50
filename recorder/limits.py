"""Sizes past which input is refused or cut. Each is far above real use; see docs/workflows.md."""

# Twice Claude Code's. Parsing takes up to 250 bytes of memory for each.
SCRIPT_BYTES = 2**20
# Characters of JSON in one prompt, result, log line, return value or set of arguments.
VALUE_CHARACTERS = 64 * 2**20
# Levels of arrays and objects in any of those. jq and orjson stop at about 256.
NESTING = 200
# Array items and object fields in a JSON text. Parsed, even `[]` takes 60 bytes of memory.
ITEMS = 4_000_000
# Characters of JSON in all the log lines and phase titles of one attempt.
LOG_CHARACTERS = 64 * 2**20
# Characters in a failed try's message. A longer one is cut, since every summary repeats it.
ERROR_CHARACTERS = 4000
# Calls in one attempt; and as many again of each other command.
COMMANDS = 250_000
# Items in all that a script gives out at once: the largest value, beside the largest fan-out.
STEP_ITEMS = ITEMS + 16 * COMMANDS

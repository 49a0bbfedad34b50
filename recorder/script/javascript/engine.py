"""The child process that runs JavaScript. Only text crosses into or out of QuickJS."""

import os
import signal
from collections.abc import Callable, Iterator

# The extension itself: the `quickjs` package around it only adds threads, and 10 ms.
from _quickjs import Context, JSException, Object

from flowtape._recorder import limits
from flowtape._recorder.platform.system import peak_memory
from flowtape._recorder.script import child

# Half of the usual real stack. A limit above the real one would be a segfault, not an error.
STACK_BYTES = 4 << 20
# See `equality.py`.
_JOINED = "const __joined=value=>typeof value==='string'?value.slice():value;"


def _source(name: str) -> str:
    with open(os.path.join(os.path.dirname(__file__), name), encoding="utf-8") as file:
        return file.read()


def _encoded(json: str) -> bytes:
    # The engine escapes only the surrogates that are alone, which UTF-8 cannot carry.
    if "\\ud" in json:
        from flowtape._recorder.values import well_formed_json

        json = well_formed_json(json)
    return json.encode()


class Engine:
    def __init__(self, memory: int, plugin: str = "") -> None:
        self._context = context = Context()
        context.set_max_stack_size(STACK_BYTES)
        context.set_memory_limit(memory)
        self._nearly_full = peak_memory() + memory * 0.8

        context.add_callable("loadLocale", lambda: self._evaluate("locale.js"))
        self._evaluate("sandbox.js")
        self.outbox = child.Outbox()
        dialect = self._evaluate("dialect.js")(
            self._evaluate("values.js")(limits.NESTING, limits.VALUE_CHARACTERS),
            self._evaluate("errors.js"),
            limits.COMMANDS,
            limits.LOG_CHARACTERS,
            self._private_callable(self._send),
            self._private_callable(self._send_call),
            self._plug_in(plugin) if plugin else None,
        )
        self._feed, self._turn, self._drain = map(dialect, ("feed", "turn", "drain"))
        self._compiled, self._refused = map(dialect, ("compiled", "refused"))
        self._scripts = 0

    def _evaluate(self, name: str) -> Object:
        return self._context.eval_bytecode(self._context.compile(_source(name), name))

    def _send(self, commands: str) -> None:
        self.outbox.add(_encoded(commands))

    def _send_call(self, rest: str, prompt: str, length: int) -> bool:
        """Send a call whose long prompt crossed as it is, unless the binding cut it short."""
        from msgspec.json import encode

        if (len(prompt) if prompt.isascii() else len(prompt.encode("utf-16-le")) // 2) != length:
            return False
        text = b'%b,"prompt":%b}' % (_encoded(rest[:-1]), encode(prompt))
        if len(text) > limits.VALUE_CHARACTERS:
            return False
        self.outbox.add(text)
        return True

    def _private_callable(self, function: Callable[..., object]) -> Object:
        """Return a Python function as a JavaScript one that no script can reach."""
        self._context.add_callable("lent", function)
        return self._context.eval("(lent => (delete globalThis.lent, lent))(lent)")

    def _plug_in(self, source: str) -> Object:
        """A plug-in is a function from SHA-256 (of a string, as JSON) to the dialect's hooks."""
        from hashlib import sha256

        from msgspec.json import decode

        digest = self._private_callable(lambda text: sha256(decode(text).encode()).hexdigest())
        return self._context.eval(source)(digest)

    def feed(self, line: bytes) -> None:
        # An input that loads a script is answered with that script's body.
        if (body := self._feed(line.decode())) is not None:
            self._compile(body)
        run_job = self._context.execute_pending_job
        while run_job() or self._turn():
            pass

    def _compile(self, body: str) -> None:
        context, file = self._context, f"script#{self._scripts}"
        self._scripts += 1
        try:
            # A body that closes the wrapper itself cannot also close this other one.
            context.compile(f'[async function(){{"use strict";\n{body}\n}}]', file)
            wrapper = (
                f"(function(){{{_JOINED}"
                f'with(this)return async function(){{"use strict";\n{body}\n}}}})'
            )
            self._compiled(context.eval_bytecode(context.compile(wrapper, file)))
        except JSException as error:
            self._refused(str(error))

    def drain(self) -> Iterator[bytes]:
        failed = self._drain()
        # Running out of memory can be silent, or can surface as any error at all.
        if failed and peak_memory() > self._nearly_full:
            raise MemoryError
        return self.outbox.reply()


def main() -> None:
    # A service manager signals every process at once. That interrupts a run, and must fail none.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    parent = child.Parent()
    serve(parent, Engine(parent.memory, parent.plugin))


def serve(parent: child.Parent, host: Engine) -> None:
    try:
        parent.serve(host.feed, host.drain, host.outbox)
    except (JSException, MemoryError):
        # The dialect catches all that a script can throw.
        os._exit(child.OUT_OF_MEMORY)

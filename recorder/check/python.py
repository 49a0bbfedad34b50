"""Finds what would keep a Python workflow from replaying, and common slips, without running it.

It follows the names that the file imports. It does not look into other modules.
"""

import ast
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from functools import cached_property

from flowtape._recorder.journal import events as ev
from flowtape._recorder.script.options import LISTS, SWITCHES, malformed, malformed_call
from flowtape._recorder.script.python.meta import Syntax
from flowtape._recorder.script.python.primitives import JOURNAL_NAMES, AgentOptions
from flowtape._recorder.script.source import Script
from flowtape._recorder.settings import EXEC
from flowtape._recorder.values import from_python

OPTIONS = ("schema", "changes", *AgentOptions.__annotations__)
_FORMED = (*LISTS, *SWITCHES)

_ADVICE = {
    "clock": "reads the clock, so a replay would differ. Pass the time in args.",
    "random": "is random, so a replay would differ. Vary by index, or use random.Random(seed).",
    "io": "does I/O that is not recorded, so a replay may differ. Use args, or an agent.",
}
# A name that ends in a dot stands for all that is in that module.
_UNREPEATABLE = {
    "clock": """time.time time.time_ns time.monotonic time.monotonic_ns time.perf_counter
        time.perf_counter_ns time.process_time time.process_time_ns datetime.datetime.now
        datetime.datetime.utcnow datetime.datetime.today datetime.date.today""",
    "random": """random. secrets. numpy.random. os.urandom os.getrandom os.getpid uuid.uuid1
        uuid.uuid4 uuid.uuid6 uuid.uuid7""",
    "io": """open input io.open os.open os.system os.popen os.listdir os.scandir os.walk os.stat
        os.getcwd os.getenv os.environ os.environ. os.remove os.unlink os.rename os.mkdir
        os.makedirs os.path.exists os.path.isfile os.path.isdir os.path.getsize os.path.getmtime
        pathlib.Path.cwd pathlib.Path.home glob.glob glob.iglob shutil. tempfile. subprocess.
        socket. sqlite3.connect urllib.request. http.client. requests. httpx. aiohttp. anthropic.
        openai. threading.Thread multiprocessing. concurrent.futures.ThreadPoolExecutor
        concurrent.futures.ProcessPoolExecutor asyncio.to_thread asyncio.open_connection
        asyncio.start_server asyncio.create_subprocess_exec asyncio.create_subprocess_shell""",
}
_CODES = {name: code for code, names in _UNREPEATABLE.items() for name in names.split()}
# These read the clock or the system's entropy only when given fewer arguments than this.
_FINE_WITH = {
    **dict.fromkeys(("time.gmtime", "time.localtime", "time.ctime", "time.asctime"), (1, "clock")),
    **dict.fromkeys(("random.Random", "random.seed", "numpy.random.default_rng"), (1, "random")),
    "time.strftime": (2, "clock"),
}
_IO_METHODS = "read_text read_bytes write_text write_bytes iterdir glob rglob run_in_executor"
# Other things have methods of these names too, so they count only in a file that imports pathlib.
_PATH_METHODS = "open exists is_file is_dir stat mkdir touch unlink"
_ENDLESS = (
    "Without --budget, budget.remaining() is infinite and this loop never ends."
    " Test budget.total too, or count the rounds."
)
_COROUTINES = ("flowtape.agent", "flowtape.parallel", "flowtape.pipeline", "flowtape.workflow")

Found = Iterator[tuple[ast.expr | ast.keyword, str, str]]


def lint(script: Script) -> list[tuple[ev.Position, str, str]]:
    """Return a position, a stable code and a message for each diagnostic, in the file's order."""
    syntax = Syntax(script.text, script.ref.path)
    findings = _Linter(syntax, script).findings()
    found = [(syntax.position(node), code, message) for node, code, message in findings]
    return sorted(found, key=lambda each: (each[0].line, each[0].column))


class _Linter:
    def __init__(self, syntax: Syntax, script: Script) -> None:
        self._phases = script.ref.phases
        statements = [each for each in syntax.root.body if not _is_main_guard(each)]
        self._nodes = [node for statement in statements for node in ast.walk(statement)]
        self._imports = dict(pair for node in self._nodes for pair in _imported(node))
        functions = (each for each in self._nodes if isinstance(each, ast.AsyncFunctionDef))
        self._coroutines = {*_COROUTINES, *(function.name for function in functions)}
        has_paths = any(name.startswith("pathlib") for name in self._imports.values())
        self._io_methods = _IO_METHODS.split() + (_PATH_METHODS.split() if has_paths else [])
        self._constants = _schema_constants(statements, self._nodes)
        self._seeded = any(
            isinstance(node, ast.Call) and node.args and self._name(node.func) == "random.seed"
            for node in self._nodes
        )

    def findings(self) -> Found:
        for node in self._nodes:
            if isinstance(node, ast.Subscript) and self._name(node.value) == "os.environ":
                yield node, "io", f"os.environ {_ADVICE['io']}"
            elif isinstance(node, ast.Call):
                yield from self._call(node, self._name(node.func))
            elif isinstance(node, ast.Expr) and self._makes_coroutine(node.value):
                yield node.value, "not-awaited", "Nothing awaits this, so it never runs."
            elif isinstance(node, ast.While) and self._only_budget_ends(node):
                yield node.test, "unguarded-budget-loop", _ENDLESS

    def _name(self, node: ast.expr) -> str:
        """Return what an expression stands for, as in `datetime.datetime.now`, or nothing."""
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.append(node.attr)
            node = node.value
        if not isinstance(node, ast.Name) or (attributes and node.id not in self._imports):
            return ""
        return ".".join([self._imports.get(node.id, node.id), *reversed(attributes)])

    def _call(self, call: ast.Call, name: str) -> Found:
        if code := self._unrepeatable(call, name):
            yield call, code, f"{name}() {_ADVICE[code]}"
        elif isinstance(call.func, ast.Attribute) and call.func.attr in self._io_methods:
            yield call, "io", f"{call.func.attr}() {_ADVICE['io']}"
        elif name == "time.sleep":
            yield call, "clock", "time.sleep() holds up the whole script. Await asyncio.sleep()."
        elif name == "flowtape.agent":
            yield from self._options(call)
        elif name == "flowtape.phase" and call.args:
            yield from self._phase(call.args[0])
        elif name == "flowtape.parallel" and call.args:
            for each in filter(self._makes_coroutine, _elements(call.args[0])):
                message = "parallel() takes functions, not coroutines: write lambda: agent(...)."
                yield each, "coroutine-in-parallel", message

    def _unrepeatable(self, call: ast.Call, name: str) -> str | None:
        if name in _FINE_WITH:
            enough, code = _FINE_WITH[name]
            return code if len(call.args) + len(call.keywords) < enough else None
        if self._seeded and name.startswith("random.") and name != "random.SystemRandom":
            return None
        return _CODES.get(name) or _CODES.get(name[: name.rfind(".") + 1])

    def _options(self, call: ast.Call) -> Found:
        yield from _malformed_command(call)
        for keyword in call.keywords:
            if keyword.arg == "phase":
                yield from self._phase(keyword.value)
            elif keyword.arg == "schema":
                yield from _invalid_schema(self._constants.get(keyword.value, keyword.value))
            elif (name := JOURNAL_NAMES.get(keyword.arg or "", keyword.arg or "")) in _FORMED:
                yield from _malformed_option(name, keyword.value)
            elif keyword.arg and keyword.arg not in ("prompt", *OPTIONS, *JOURNAL_NAMES.values()):
                hint = "".join(
                    f" Did you mean {m}?" for m in get_close_matches(keyword.arg, OPTIONS, 1)
                )
                yield keyword, "unknown-option", f"agent() ignores the option {keyword.arg}.{hint}"

    def _phase(self, title: ast.expr) -> Found:
        is_text = isinstance(title, ast.Constant) and isinstance(title.value, str)
        if self._phases and is_text and (text := ast.literal_eval(title)) not in self._phases:
            yield title, "undeclared-phase", f"The phase {text!r} is not in meta's phases."

    def _only_budget_ends(self, loop: ast.While) -> bool:
        match loop.test:
            case ast.Compare(ast.Call(function), [ast.Gt() | ast.GtE()]) | ast.Call(function):
                on_budget = self._name(function) == "flowtape.budget.remaining"
            case _:
                return False
        exits = (ast.Break, ast.Return, ast.Raise)
        if not on_budget or any(isinstance(node, exits) for node in ast.walk(loop)):
            return False
        return not self._reads_total

    @cached_property
    def _reads_total(self) -> bool:
        attributes = (node for node in self._nodes if isinstance(node, ast.Attribute))
        return any(self._name(node) == "flowtape.budget.total" for node in attributes)

    def _makes_coroutine(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Call) and self._name(node.func) in self._coroutines


def _schema_constants(statements: list[ast.stmt], nodes: list[ast.AST]) -> dict[ast.expr, ast.expr]:
    """Map each `schema=NAME` to its value, where nothing else in the file can change that."""
    values = {
        target.id: statement.value
        for statement in statements
        if isinstance(statement, ast.Assign)
        and isinstance(target := statement.targets[0], ast.Name)
    }
    given = (node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "schema")
    uses = {node: node.id for node in given if isinstance(node, ast.Name)}
    others = Counter(node.id for node in nodes if isinstance(node, ast.Name) and node not in uses)
    others.update(node.arg for node in nodes if isinstance(node, ast.arg))
    return {use: values[name] for use, name in uses.items() if name in values and others[name] == 1}


def _malformed_command(call: ast.Call) -> Found:
    options = {}
    for keyword in call.keywords:
        with suppress(ValueError, TypeError):
            name = keyword.arg or ""
            options[JOURNAL_NAMES.get(name, name)] = ast.literal_eval(keyword.value)
    if options.get("backend") == EXEC and call.args:
        command = call.args[0].value if isinstance(call.args[0], ast.Constant) else None
        if problem := malformed_call(command, options):
            yield call.args[0], "invalid-command", problem


def _malformed_option(name: str, node: ast.expr) -> Found:
    # If part of it is computed, only a run can tell.
    with suppress(ValueError, TypeError):
        value = from_python(ast.literal_eval(node))
        if value is not None and (problem := malformed({name: value})):
            yield node, "invalid-option", problem


def _invalid_schema(node: ast.expr) -> Found:
    if not isinstance(node, ast.Dict):
        return
    from flowtape._recorder.schemas import InvalidSchema, Schema

    try:
        Schema(from_python(ast.literal_eval(node)))
    except InvalidSchema as error:
        yield node, "invalid-schema", f"This schema is invalid: {error}"
    except (ValueError, TypeError):
        # Part of it is computed, so only a run can tell.
        return


def _imported(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Yield each name that a statement binds, with what it stands for."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            top = alias.name.partition(".")[0]
            yield (alias.asname, alias.name) if alias.asname else (top, top)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            yield alias.asname or alias.name, f"{node.module}.{alias.name}"


def _elements(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.List | ast.Tuple):
        return node.elts
    return [node.elt] if isinstance(node, ast.ListComp | ast.GeneratorExp) else []


def _is_main_guard(statement: ast.stmt) -> bool:
    """flowtape never runs what is under `if __name__ == "__main__"`."""
    match statement:
        case ast.If(
            test=ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]),
            orelse=[],
        ):
            return True
    return False

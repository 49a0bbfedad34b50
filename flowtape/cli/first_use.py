"""What to tell someone whose store is still empty."""

from flowtape._recorder.context import Context
from flowtape._recorder.text import count
from flowtape.cli.text.terminal import say


def suggest_import(context: Context) -> None:
    if context.store.ids():
        return
    from flowtape.operations.store.import_runs import waiting_runs

    if waiting := waiting_runs(context):
        say(f"`flowtape import` finds {count(waiting, 'run')} to copy into the store.")

import pytest

import flowtape
from flowtape._recorder.journal import events as ev
from tests.support.journals import EPOCH, Journal

PRICES = "[prices.small]\ninput = 2\noutput = 1\n"


@pytest.fixture
def folder(cli):
    journal = Journal()
    for model, cost in (("small", None), ("small", 0.5), ("listed", 0.25)):
        call, usage = journal.call(model), ev.Usage(input_tokens=1_000_000, cost_usd=cost)
        journal.add(
            ev.RequestMade(call=call, provider="", model=model, usage=usage, started=0, at=EPOCH)
        )
        journal.answer(call)
    return journal.end().save(cli)


def costs(folder):
    return [
        flowtape.usage().total["cost_usd"],
        flowtape.list_runs()[0].usage.cost_usd,
        flowtape.load(folder).usage.cost_usd,
        flowtape.diff(folder, folder).new.usage.cost_usd,
    ]


def test_every_report_applies_a_price_that_was_set_later(cli, folder):
    assert costs(folder) == [None] * 4
    stored = {path: path.read_bytes() for path in folder.iterdir()}
    cli.write("flowtape.toml", PRICES)
    assert costs(folder) == [2.75] * 4
    assert [call.usage.cost_usd for call in flowtape.load(folder).calls] == [2, 0.5, 0.25]
    for command in (["ls"], ["show", folder], ["show", folder, "--markdown"]):
        assert "$2.75" in cli(*command).stdout
    assert {path: path.read_bytes() for path in folder.iterdir()} == stored


def test_a_mistake_in_the_settings_does_not_hide_a_run(cli, folder):
    cli.write("flowtape.toml", "[prices")
    assert flowtape.list_runs()[0].usage.cost_usd is flowtape.load(folder).usage.cost_usd is None
    with pytest.raises(flowtape.InputError, match=r"flowtape\.toml"):
        flowtape.usage()

from flowtape._recorder.journal.storage.writer import Writer
from tests.support.journals import Journal


def test_it_asks_first(cli):
    folder = Journal().end().save(cli)
    assert "--yes" in cli("rm", "wf_hand", input="", exit=2).stderr
    assert "wf_hand  completed" in cli("rm", "wf_hand", input="n\n", exit=1).stderr
    assert folder.exists()
    cli("rm", "wf_hand", input="y\n")
    assert not folder.exists()


def test_it_removes_only_the_named_runs_even_damaged_ones(cli):
    kept, whole, damaged = (Journal(f"wf_{name}").save(cli) for name in ("kept", "a", "b"))
    (damaged / "journal.jsonl").write_text("nonsense\nnonsense\n")
    done = cli("rm", "--yes", "--json", "wf_a", whole / "run.json", "wf_b")
    assert done.json == {"removed": ["wf_a", "wf_b"]}
    assert list(kept.parent.iterdir()) == [kept]


def test_one_live_run_stops_it_before_any_is_removed(cli):
    ended, live = Journal("wf_ended").end().save(cli), Journal("wf_live").save(cli)
    with Writer(live):
        assert "still running" in cli("rm", "--yes", "wf_ended", "wf_live", exit=2).stderr
    assert ended.exists() and live.exists()


def test_it_refuses_what_is_not_a_run_of_the_store(cli):
    stored = Journal().save(cli)
    outside = Journal("wf_outside").save(cli, cli.project / "wf_outside")
    (stored.parent / "wf_link").symlink_to(outside)
    for target in (outside, "wf_link", stored.parent):
        assert "rm removes nothing else" in cli("rm", "--yes", target, exit=2).stderr
    assert (outside / "journal.jsonl").exists() and stored.exists()

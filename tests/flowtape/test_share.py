"""What a shared copy holds, what it never holds, and what can be done with it."""

import asyncio
import base64
import hashlib
import json
import re
import shutil
import zlib
from pathlib import Path
from urllib.parse import quote

import msgspec
import pytest
from click.testing import CliRunner

import flowtape
from flowtape._exporters.share.fields import RULES
from flowtape._exporters.share.labelled import secrets_in_value
from flowtape._exporters.share.scrubber import Scrubber
from flowtape._recorder.backends.contract import Backend, BackendError
from flowtape._recorder.context import Context
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.journal.storage.reader import read
from flowtape._recorder.platform.clock import now
from flowtape._recorder.workspace.versions import version_of
from flowtape.cli.main import group
from flowtape.operations.running import start
from tests.support.file_agents import git
from tests.support.journals import Journal
from tests.support.staged import USAGE, Stage

TESTS = Path(__file__).parents[1]
SECRET, USER = 'pl4nted/s3cret"é', "zaphodb"
# No variable holds these: one has the shape of a key, and the run itself labels the other.
SHAPED, LABELLED = "ghp_" + "Zq7" * 12, "tr0ub4dor"
MARKS = ("pl4nted", USER, "Zq7Zq7", LABELLED)
SCRIPT = """
const text = args.text, schema = { type: 'object', description: text }
phase(text); log(text)
const found = await agent(text, { label: text, schema, [text]: text })
await agent('Fail ' + text)
return { [text]: found, password: args.password }
"""


def command(*arguments, exit=0):
    done = CliRunner().invoke(group, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == exit, done.output
    return done.stdout


def everything_in(folder):
    """The names and the content of all files, unpacked."""
    parts = []
    for path in sorted(Path(folder).rglob("*")):
        raw = path.read_bytes() if path.is_file() else b""
        content = zlib.decompress(raw) if path.parent.name == "files" else raw
        parts += (str(path.relative_to(folder)), content.decode())
    return "\n".join(parts)


def hashes_in(text):
    return set(re.findall(r"[0-9a-f]{32,}", text)) - {"0" * 64}


@pytest.fixture
def planted(cli, monkeypatch):
    """A run with all of those in every text that a script, an agent or a file can give."""
    home = cli.home / USER
    (project := home / "project").mkdir(parents=True)
    for name, value in {"HOME": home, "USER": USER, "DEPLOY_TOKEN": SECRET}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(project)
    text = f"legible {SECRET} {SHAPED} {LABELLED} {home}/notes by {USER}"
    edited = project / f"{USER}.txt"
    edited.write_text("old\n")
    git(project, "init", "-q", "-b", f"{USER}/work")
    git(project, "add", ".")
    git(project, "commit", "-qm", "Start")

    async def ask(task, reporter):
        reporter.session(f"session-{USER}")
        tool = {"id": USER, "name": f"mcp__{USER}", "state": "done", "summary": text}
        access = ev.Access(read=(str(home / ".netrc"),), edited=(str(edited),))
        times = {"call": task.call, "started": now(), "at": now()}
        edited.write_text(text)
        # The last is a version that no snapshot has seen, as of a file outside the project.
        old, new, unseen = (version_of("f", each.encode()) for each in ("old\n", text, SECRET))
        rewrites = ((old, new), (None, unseen))
        reporter.record(ev.ToolUsed(writes=True, access=access, rewrites=rewrites, **tool, **times))
        model = {"provider": "local", "model": f"{home}/model.gguf", "server": f"{USER}.example"}
        reporter.record(ev.RequestMade(usage=USAGE, **model, **times))
        image = {"type": "image", "source": {"data": "pixels"}}
        rows = [
            *({"type": "stream_event", "delta": part} for part in (SHAPED[:9], SHAPED[9:])),
            {"type": "assistant", "cwd": text, "message": {"content": f"spoken {text}"}},
            {"type": "user", "message": {"content": [{"type": "tool_result", "content": [image]}]}},
        ]
        Path(task.transcript).write_text("\n".join(map(json.dumps, rows)))
        if task.prompt.startswith("Fail"):
            raise BackendError("agent", text)
        return {text: text}

    script = project / f"{USER}.js"
    script.write_text(f"export const meta = {json.dumps({'name': USER, 'description': text})}\n")
    script.write_text(script.read_text() + SCRIPT)
    options = start.RunOptions(
        settings={"backend": "staged", "permission_mode": "acceptEdits"},
        connect=lambda *_: Backend(name="staged", ask=ask, tools="reported", concurrency=1),
        args={"text": text, "password": LABELLED},
        tags={"owner": USER},
        warn=print,
    )
    return asyncio.run(start.run(Context.current(), script, options))


@pytest.mark.parametrize("flags", [[], ["--transcripts"], ["--no-content"]])
def test_nothing_planted_is_in_the_copy_and_the_commands_open_it(planted, flags):
    shared = json.loads(command("share", "last", "-o", "out", "--json", *flags))
    held, original = everything_in("out"), planted.file.read_text()
    for mark in (*MARKS, str(planted.path.parents[2]), "pixels"):
        assert mark.lower() not in held.lower(), mark
    assert ("legible" in held) == (flags != ["--no-content"])
    with_transcripts = flags == ["--transcripts"]
    assert ("spoken" in held) == ("+legible" in held) == with_transcripts
    # Of the original's hashes only its head is left, and a commit, which hashes no guessable text.
    commit = planted.run.latest.started.git_commit
    old = {hashlib.sha256(b"old\n").hexdigest()[:32]} if with_transcripts else set()
    assert hashes_in(held) & hashes_in(original + " " + planted.head) <= {
        planted.head,
        commit,
        *old,
    }
    run = read(Path(shared["journal"])).run
    ((step,),) = filter(None, run.files.steps.values())
    assert next(iter(run.latest.calls[0].tools)).rewrites[0] == (step.old, step.new)
    assert planted.run.created.nonce and planted.run.latest.started.script.source not in held

    report = json.loads(command("audit", "out", "--json", "--head", shared["head"]))
    assert planted.head == shared["original_head"] != shared["head"]
    assert any(f["code"] == "redacted" and planted.head in f["message"] for f in report["findings"])
    assert "a redacted copy" in command("show", "out") and command("show", "out", "1")
    assert "redacted copy" in Path(command("view", "out").strip()).read_text()
    ours, theirs = (json.loads(command("show", run, "--json")) for run in ("last", "out"))
    for name in ("usage", "calls", "status", "started_at", "seconds"):
        assert ours[name] == theirs[name]
    assert theirs["redacted"]["head"] == planted.head
    assert flowtape.usage("out").total == flowtape.usage("last").total
    assert with_transcripts or "`share --transcripts`" in str(flowtape.changes("out").warnings)


def test_an_acp_agents_transcript_is_shared_without_secrets_or_images(planted):
    text = {"type": "text", "text": f"spoken {SECRET}"}
    parts = [{"type": "content", "content": e} for e in (text, {"type": "image", "data": "pixels"})]
    rows = [
        {"sessionUpdate": "agent_thought_chunk", "content": text},
        {"sessionUpdate": "tool_call", "kind": "read", "content": parts, "rawOutput": "pixels"},
        {"sessionUpdate": "agent_message_chunk", "content": text},
    ]
    for path in planted.path.glob("transcripts/*"):
        path.write_text("\n".join(map(json.dumps, rows)))
    shared = flowtape.share("last", "out", transcripts=True)
    first = min(Path("out").glob("transcripts/*"), default=None)
    assert shared.transcripts and first and first.read_text().count("spoken") == 3
    assert not re.search("pl4nted|pixels", everything_in("out"))


def test_a_path_that_goes_up_is_printed_as_where_it_leads(planted):
    Path("deep/er").mkdir(parents=True)
    Path("link").symlink_to("deep/er")
    assert flowtape.share("last", "link/../out").path == str(Path("deep/out").resolve())
    (sent,) = flowtape.export("last", otlp_file="deep/../spans").exports
    assert sent.destination == str(Path("spans").resolve())


def test_it_says_what_it_removed_and_replaces_nothing(planted):
    said = command("share", "last", "-o", "out")
    for kind in ("secrets", "home paths", "user names", "keys, hashes and ids", "transcripts"):
        assert re.search(rf"  {kind}: [1-9]", said)
    before = everything_in("out")
    for output in ("out", "out/index.html", "out/index.html/in", planted.path / "in"):
        with pytest.raises(flowtape.InputError, match="Name a"):
            flowtape.share("last", output)
    with pytest.raises(flowtape.InputError, match="Transcripts are content"):
        flowtape.share("last", "other", content=False, transcripts=True)
    assert everything_in("out") == before and not Path("other").exists()


def test_a_checkout_is_not_written_among_the_runs(planted):
    with pytest.raises(flowtape.InputError, match="among recorded runs"):
        flowtape.checkout("last", 1, planted.path.parent / "new")


def test_a_copy_is_never_resumed_or_acted_on_also_from_the_store(cli):
    stage = Stage()
    stage.run(script := cli.script("return await agent('Ask')"))
    shared = flowtape.share("last", "out")
    keys = (stage.recording.path / "keys").read_text()
    flowtape.remove(shared.run_id)
    assert flowtape.import_runs("out").new == 1 and "(redacted)" in command("ls")
    stored = stage.recording.path
    before = (stored / "journal.jsonl").read_bytes()
    for run in ("out", shared.run_id):
        for act in (
            lambda run: flowtape.resume(run, backend="dry"),
            lambda run: flowtape.resume(run, backend="dry", fork=True),
            lambda run: flowtape.plan(run, backend="dry"),
            lambda run: flowtape.checkout(run, 1, "files"),
            flowtape.replay,
            flowtape.apply,
        ):
            with pytest.raises(flowtape.InputError, match="is a redacted copy"):
                act(run)
    with pytest.raises(flowtape.InputError, match="is a redacted copy"):
        flowtape.answer(shared.run_id, 1, "Yes")
    assert (stored / "journal.jsonl").read_bytes() == before
    # Even with the original's keys, and no mark that it came from outside.
    made = {each.call: each for each in stage.recording.events if type(each) is ev.CallMade}
    events = read(Path(shared.journal)).events
    forged = Recording.of((made[e.call] if type(e) is ev.CallMade else e for e in events), stored)
    (stored / "journal.jsonl").write_bytes(b"".join(line + b"\n" for line in forged.lines()))
    (stored / "keys").write_text(keys)
    assert Stage().run(script, cache=True) == ["Ask"]


def test_an_older_release_finds_an_unknown_event_among_a_forks_own_attempts(cli):
    stage = Stage()
    stage.run(cli.script("return await agent('Ask')"))
    stage.resume(fork=True)
    events = read(Path(flowtape.share(stage.recording.path, "out").journal)).events
    assert type(events[1]) is type(events[-1]) is ev.Redacted


def test_what_has_no_rule_is_left_out(cli, monkeypatch):
    journal = Journal()
    journal.answer(journal.call("later label"))
    journal.add(ev.Logged(text="later log"))
    folder = journal.end().save(cli)
    line = {"event": "later", "text": "later event", "prev": journal.recording.head}
    with open(folder / "journal.jsonl", "ab") as file:
        file.write(msgspec.json.encode(line) + b"\n")
    monkeypatch.delitem(RULES[ev.CallMade], "label")
    monkeypatch.delitem(RULES, ev.Logged)
    assert flowtape.share(folder, "out").removed["unknown_events"] == 2
    assert not re.search("later (label|log|event)", everything_in("out"))


@pytest.mark.parametrize("content", [True, False])
@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_older_runs_keep_their_story_and_lose_their_microseconds(name, content):
    def story(run):
        report = flowtape.audit(run)
        return report.ok, [(each.decision, each.reason) for each in report.calls]

    shared = flowtape.share(TESTS / "golden" / name, "out", content=content)
    assert story(shared) == story(TESTS / "golden" / name)
    times = re.findall(r'"(?:at|started|time)":(\d+)', Path(shared.journal).read_text())
    assert times and all(each.endswith("000") for each in times)


def test_a_stored_copy_opens_in_every_later_release():
    golden = TESTS / "golden/redacted"
    assert flowtape.audit(golden).ok and flowtape.load(golden).calls.total == 4
    with pytest.raises(flowtape.InputError, match="is a redacted copy"):
        flowtape.resume(golden, backend="dry")


@pytest.mark.parametrize("options", [{"transcripts": True}, {"content": False}])
def test_a_colleagues_run_of_claude_code(cli, options):
    """Nothing in this shell names its user or its secret."""
    source = shutil.copytree(TESTS / "replay/claude/recordings/resumed", cli.home / "sent")
    (session,) = source.glob("projects/*/*.jsonl")
    cwd = re.search(r'"cwd": ?"([^"]+)"', session.read_text())[1]
    for path in (path for path in source.rglob("*") if path.is_file()):
        text = path.read_text().replace(cwd, f"/Users/{USER}/work")
        said = f'"text":"{USER} has DB_PASSWORD={LABELLED} '
        path.write_text(re.sub('"text": ?"', said, text))
    shared = flowtape.share(source, "out", **options)
    held = everything_in("out")
    assert USER not in held and LABELLED not in held and str(cli.home) not in held
    assert session.stem not in held
    assert ("DB_PASSWORD=[hidden]" in held) == ("transcripts" in options)
    report, expected = flowtape.audit(shared), json.loads((source / "expected.json").read_bytes())
    assert (report.ok, report.paid_twice) == (True, expected["paid_twice"])
    assert flowtape.load(shared).usage.output_tokens == expected["true_tokens"]["output_tokens"]


def b64(text, encoding="utf-8"):
    return base64.b64encode(text.encode(encoding)).decode()


@pytest.mark.parametrize("private", [SECRET, SHAPED, "/srv/people/x1", "/home/other", USER, "Zoë"])
@pytest.mark.parametrize(
    "encode",
    [
        str,
        b64,
        lambda text: b64(f"a {text} b"),
        lambda text: "id/" + b64(f"abc {text} b"),
        lambda text: b64(b64(f"x {text} ")),
        lambda text: b64(f"{text} is it", "utf-16-le"),
        lambda text: base64.urlsafe_b64encode(f"??? {text}".encode()).decode(),
        lambda text: base64.encodebytes(f"{'x' * 54} {text} end".encode()).decode(),
        lambda text: text.encode().hex(),
        lambda text: quote(quote(text, safe=""), safe=""),
        lambda text: "".join(f"%{byte:02x}" for byte in text.encode()),
        lambda text: "".join(f"\\u{ord(each):04x}" for each in text),
        lambda text: "".join(f"&#{ord(each)};" for each in text),
        lambda text: json.dumps(json.dumps(text)),
    ],
)
def test_an_encoding_hides_nothing(private, encode):
    scrubber = Scrubber([SECRET], ["/srv/people/x1"], [USER, "Zoë"])
    scrubbed = scrubber.text(f"before {encode(private)} after")
    assert re.fullmatch(r"""before ["\\]*(\[hidden]|\[user]|~)["\\\n]* after""", scrubbed)


@pytest.mark.parametrize(
    "text",
    [
        "\x1b[01;32m/home/qx/a\x1b[0m",
        "cc -I/home/qx/include",
        "/Volumes/Macintosh HD/Users/qx/a",
        "/c/Users/qx/a",
        r"\\wsl$\Ubuntu\home\qx\a",
        r"C:\Users\Ann Qx\Desktop",
        ".claude/projects/-home-qx-work/a",
        "~qx/notes",
        "Author: Ann Qx <ann@example.com>",
        "jd@box:~$ ls -l\n-rw------- 1 jd jd 2 a",
    ],
)
def test_a_home_or_a_short_login_as_programs_print_it(text):
    assert not re.search("qx|jd", Scrubber([], [], ["jd"]).text(text).lower())


def test_ordinary_text_stays_and_keys_stay_apart():
    scrubber = Scrubber(["12345678"], ["/root"], ["ann", "root", "Ann Lee"])
    plain = (
        f"src/home/index.js, git-root/root: planning 100% of a\\b pkg@1.2 {b64('harmless text')}"
    )
    assert scrubber.text(plain) == plain and not +scrubber.removed
    private = "Ann, ann-lee, byAnn ann@example.com /root/x C:\\Users\\bo\\x -root-x"
    assert scrubber.text(private) == "[user], [user], by[user] [email] ~/x ~\\x ~-x"
    assert scrubber.value({"ann": 12345678, "ANN": 1234}) == {
        "[user]": "[hidden]",
        "[user] 1": 1234,
    }


@pytest.mark.parametrize(
    ("value", "secret"),
    [
        ("export DB_PASSWORD=swordfish\n", "swordfish"),
        ("STRIPE_KEY = 'abcd-efgh'", "abcd-efgh"),
        ('{\\"apiKey\\": \\"abcdefgh\\"}', "abcdefgh"),
        ("-H Authorization: Basic dXNlcjpwYXNz", "dXNlcjpwYXNz"),
        ("login --token ab12cd34 now", "ab12cd34"),
        ("The password is hunter22.", "hunter22"),
        ([{"db": {"password": "correct horse"}}], "correct horse"),
        ("curl -s -u bob:swordfish https://x.example", "swordfish"),
        ("mysql -u bob -P3306 -pswordfish db", "swordfish"),
        ("machine h login bob password swordfish", "swordfish"),
        ("<password>swordfish</password>", "swordfish"),
        ("Server=a;Pwd=swordfish;", "swordfish"),
        ("db:\r\n  password: swordfish\r\n  port: 1", "swordfish"),
        ("Cookie: a=b; session=0123456789ab", "0123456789ab"),
        ("PASSWORD=\x1b[1mswordfish\x1b[0m", "swordfish"),
        (["login", "--password", "swordfish"], "swordfish"),
        ([{"name": "API_TOKEN", "value": "swordfish"}], "swordfish"),
        ({"credentials": {"user": "somebody", "github": "ab12cd34"}}, "ab12cd34"),
        ({"password": {"type": "string", "description": "At least 8 letters"}}, None),
        ("token = get_token2(x); password: string; API_KEY=$OTHER; the token v2ab", None),
        ({"key": "finding-1", "max_tokens": 100000000, "password": "required"}, None),
    ],
)
def test_what_a_run_labels_as_a_secret(value, secret):
    assert set(secrets_in_value(value)) == ({secret} if secret else set())


def test_the_name_in_gits_settings_is_taken_out(cli):
    git(cli.project, "init", "-q")
    git(cli.project, "config", "user.name", "Trillian Astra")
    run = cli.run("return 'Written by Trillian Astra'")
    copy = everything_in(flowtape.share(run["path"], cli.home / "copy").path)
    assert "Written by [user]" in copy and "Trillian" not in copy


def test_the_page_of_a_copy_stands_for_the_copy(cli):
    run = flowtape.run(cli.script("return agent('hi')"), backend="dry")
    assert run.run_id in cli("show", flowtape.share(run, "copy").page).stdout

"""Runs that are left alone must not lie, run away or hang."""

import os
import socket
import subprocess
from itertools import accumulate

import pytest

from tests.support.agents import eventually

SCHEMA = "{ type: 'object', required: ['title'], properties: { title: { type: 'string' } } }"


def fan_out(count, prompt="`item ${i}`", options="{}"):
    return (
        f"const all = await parallel(Array.from({{ length: {count} }}, (_, i) => () =>"
        f" agent({prompt}, {options})))\nreturn all.filter(Boolean).length"
    )


def of_kind(cli, run, kind):
    return [event for event in cli.events(run) if event["event"] == kind]


def served(api):
    return sum(sum(request["usage"].values()) for request in api.requests if request["usage"])


def tokens(run):
    return run["usage"]["input_tokens"] + run["usage"]["output_tokens"]


class TestAFailedRunSaysSo:
    @pytest.mark.parametrize("status", [429, 401])
    def test_an_outage_pauses_and_an_early_resume_loses_nothing(self, cli, api, status):
        api.fail_from(10, status)
        cli.env["FLOWTAPE_RETRIES"] = "0"
        run = cli.run(fan_out(44), "--concurrency", "1", exit=4)
        assert (run["status"], run["calls"]["failed"], len(api.requests)) == ("paused", 0, 10)
        early = cli("resume", "last", "--json", exit=4)
        assert early.json["calls"]["reused"] == 9 and len(api.requests) == 11
        assert ("expected to lift at" in early.stderr) == (status == 429)
        assert cli("replay", "last", "--json").json["identical"]
        api.heal()
        run = cli("resume", "last", "--json", "--concurrency", "16").json
        assert (run["result"], run["calls"]["live"]) == (44, 35)

    def test_an_error_or_a_cut_off_reply_is_never_a_result(self, cli, api):
        cli.env["FLOWTAPE_RETRIES"] = "1"
        stops = "['stop=max_tokens', 'stop=refusal', 'sseerr', 'fail=400', 'fail=500']"
        run = cli.run(f"return parallel({stops}.map(d => () => agent(`[[${{d}}]]`)))", exit=3)
        assert run["result"] == [None] * 5
        kinds = [failed["kind"] for failed in run["failures"]]
        assert kinds == ["output_limit", "refusal", "server", "invalid_request", "server"]
        assert all("value" not in event for event in of_kind(cli, run, "result"))

    def test_summary_json_and_exit_code_name_the_calls_out_of_schema_tries(self, cli, api):
        options = f"{{ label: `check:${{i}}`, schema: {SCHEMA} }}"
        script = cli.script(fan_out(10, "`${i} ${i % 5 == 2 ? '[[bad=5]]' : ''}`", options))
        done = cli("run", script, "--json", exit=3)
        assert (done.json["status"], done.json["result"]) == ("degraded", 8)
        assert [failed["label"] for failed in done.json["failures"]] == ["check:2", "check:7"]
        closing = done.stderr[done.stderr.index("degraded") :]
        assert "check:2" in closing and "check:7" in closing and "flowtape resume" in closing
        assert tokens(done.json) == served(api) and len(api.requests) == 18
        assert cli("resume", "last", "--allow-failures", "--json").json["status"] == "degraded"

    def test_retry_after_holds_the_whole_run_back_and_uses_no_schema_try(self, cli, api):
        cli.write("wait.sh", cli.wait_for("try_failed") + "echo refused")
        body = f"""
            const limited = agent('a [[failn=429,1]] [[bad=4]]', {{ schema: {SCHEMA} }})
            await agent('b', {{ backend: 'command' }})
            return [await agent('c'), await limited]
        """
        run = cli.run(body, "--command", "sh wait.sh")
        assert run["result"] == ["R:c", {"title": "S:a"}]
        refused = next(request for request in api.requests if request["status"] == 429)
        later = next(request for request in api.requests if request["prompt"] == "c")
        assert later["start"] - refused["end"] >= 0.95

    def test_a_rate_limit_that_does_not_lift_pauses_after_a_bounded_number_of_tries(self, cli, api):
        run = cli.run("await agent('[[fail=429]]')", env={"FLOWTAPE_RETRIES": "1"}, exit=4)
        assert run["status"] == "paused" and len(api.requests) == 2

    def test_a_server_that_is_down_pauses_the_run_and_fails_no_call(self, cli, api):
        with socket.socket() as silent:
            silent.bind(("127.0.0.1", 0))
            down = {"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
            assert cli.run(fan_out(30), env=down, exit=4)["calls"]["failed"] == 0
        assert cli("resume", "last", "--json").json["result"] == 30

    def test_errors_that_the_script_swallowed_are_in_the_summary(self, cli):
        done = cli("run", cli.script("await parallel([() => nothing.here])"), "--backend", "dry")
        assert "went on after 1 error" in done.stderr


class TestRunawayCost:
    def test_the_script_cannot_catch_a_cap_and_a_higher_cap_resumes(self, cli, api):
        body = """
            let done = 0
            for (let i = 0; i < 60; i++) try { await agent(`n ${i}`); done++ } catch { log('caught') }
            return done
        """
        run = cli.run(body, "--max-agents", "50", exit=4)
        assert (run["logs"], run["result"], len(api.requests)) == ([], None, 50)
        again = cli("resume", "last", "--json", exit=4)
        assert again.json["calls"]["reused"] == 50 and len(api.requests) == 50
        assert "--max-agents" in again.stderr.splitlines()[-1]
        assert cli("resume", "last", "--max-agents", "60", "--json").json["result"] == 60

    @pytest.mark.parametrize("cap", [("--max-cost", "0.001"), ("--max-tokens", "2000")])
    def test_spending_stops_at_the_cap_and_the_overshoot_is_reported(self, cli, api, cap):
        run = cli.run(fan_out(50, "`${i} [[delay=100]]`"), *cap, "--concurrency", "4", exit=4)
        assert 4 <= len(api.requests) <= 6 and tokens(run) == served(api)
        assert f"over {cap[0]}" in run["error"]
        if cap[0] == "--max-tokens":
            assert f"{served(api) - 2000:,} over" in run["error"]

    def test_a_call_within_max_agents_is_retried_although_the_next_has_hit_the_cap(self, cli, api):
        run = cli.run(fan_out(3, "`${i} [[failn=500,1]]`"), "--max-agents", "2", exit=4)
        assert sorted(event["call"] for event in of_kind(cli, run, "result")) == [1, 2]

    def test_a_pause_does_not_throw_away_work_whose_answer_only_needs_repair(self, cli, api):
        answer = """[ -z $FLOWTAPE_CALL_REPAIR ] || echo '{"title": "ok"}'"""
        cli.write("work.sh", cli.wait_for("cancel") + answer)
        body = f"""
            const work = agent('a', {{ backend: 'command', schema: {SCHEMA} }})
            await Promise.all([work, agent('[[fail=401]]')])
        """
        run = cli.run(body, "--command", "sh work.sh", exit=4)
        assert [event["value"] for event in of_kind(cli, run, "result")] == [{"title": "ok"}]

    def test_a_cap_that_could_not_be_kept_is_refused(self, cli, api):
        script = cli.script("await agent('a', { model: args })")
        assert "no price" in cli("run", script, "--max-cost", "1", "--model", "odd", exit=2).stderr
        assert "no price" in cli("run", script, "--max-cost", "1", "--args", "odd", exit=4).stderr
        by_command = ("--backend", "command", "--command", "cat", "--max-tokens", "9")
        assert "reports no tokens" in cli("run", script, *by_command, exit=2).stderr
        assert not api.requests

    def test_a_dry_run_prints_calls_by_phase_and_model(self, cli):
        body = "phase('Scan'); await agent('a', { model: 'haiku' }); await agent('b', { model: 'haiku' })"
        script = cli.script(body + "\nphase('Fix'); await agent('c', { backend: 'claude' })")
        stderr = cli("run", script, "--backend", "dry", "--model", "big").stderr
        assert "Scan: 2 calls to haiku" in stderr and "Fix: 1 call to big" in stderr

    def test_models_can_be_remapped_and_the_record_shows_both_names(self, cli, api):
        body = "await agent('a'); await agent('b', { model: 'inherit' }); await agent('c', { model: 'haiku' })"
        paused = cli.run(body, "--backend", "openai", "--model", "big", exit=4)
        assert '[aliases.openai]\nhaiku = "MODEL"' in paused["error"]
        cli.write("flowtape.toml", '[aliases.openai]\nhaiku = "small"')
        run = cli("resume", "last", "--json").json
        assert [request["model"] for request in api.requests] == ["big", "big", "small"]
        assert of_kind(cli, run, "call")[-1]["options"] == {"model": "haiku"}
        assert of_kind(cli, run, "try")[-1]["model"] == "small"

    def test_nested_fan_outs_keep_to_the_concurrency_and_never_deadlock(self, cli, api):
        cli.script(fan_out(4, "`${args} ${i} [[delay=20]]`"), "child.js")
        body = "return parallel([1, 2].map(a => () => parallel([1, 2].map(b => () => workflow({ scriptPath: 'child.js' }, a * 10 + b)))))"
        run = cli.run(body, "--concurrency", "3")
        assert run["result"] == [[4, 4], [4, 4]]
        # On a busy machine, calls that are in flight together may reach the server one by one.
        steps = ({"try": 1, "result": -1}.get(event["event"], 0) for event in cli.events(run))
        assert api.peak_concurrency <= max(accumulate(steps)) == 3

    def test_a_call_may_name_another_backend(self, cli, api):
        run = cli.run("return [await agent('a'), await agent('b', { backend: 'openai' })]")
        assert [request["api"] for request in api.requests] == ["anthropic", "openai"]
        assert tokens(run) == served(api)

    @pytest.mark.parametrize("option", ["agentType: 'Explore'", "isolation: 'worktree'"])
    def test_an_option_that_the_backend_cannot_honour_stops_the_run(self, cli, api, option):
        run = cli.run(f"await parallel([() => agent('a', {{ {option} }})])", exit=4)
        assert "cannot honour" in run["error"] and not api.requests


class TestHangs:
    def test_the_other_results_can_be_read_while_an_agent_is_silent(self, cli, api):
        script = cli.script(fan_out(9, "i == 4 ? '[[hang]]' : `item ${i}`"))
        with cli.start("run", script) as process:
            eventually(lambda: len(api.requests) == 9)
            eventually(lambda: "R:item 8" in cli("show", "last", "9").stdout)
            assert process.poll() is None
            process.terminate()

    def test_a_silent_agent_times_out_and_the_others_finish(self, cli, api):
        # Only the silent one has the short limit, which a busy machine could make any call miss.
        body = fan_out(9, "i == 4 ? '[[hang]]' : `item ${i}`", "i == 4 ? {} : { stallMs: 120000 }")
        run = cli.run(body, "--idle-timeout", "1", exit=3)
        assert (run["result"], run["failures"][0]["kind"]) == (8, "timeout")
        assert "No sign of life for 1 s" in run["failures"][0]["message"]
        assert not run["usage"]["complete"]

    def test_an_agent_that_keeps_talking_outlives_the_idle_limit_but_not_the_total(self, cli):
        talker = "sh -c 'for i in $(seq 60); do echo $i; sleep 0.1; done'"
        body = "return parallel([() => agent('a'), () => agent('b', { timeoutMs: 300 })])"
        run = cli.run(
            body, "--backend", "command", "--command", talker, "--idle-timeout", "5", exit=3
        )
        assert run["result"][0].endswith("60") and run["result"][1] is None
        assert "No answer within 0.3 s" in run["failures"][0]["message"]


class TestArguments:
    @pytest.mark.parametrize(
        ("given", "arrives"),
        [
            ('{"n": [1]}', {"n": [1]}),
            ("fix the bug", "fix the bug"),
            ("15", 15),
            ("@a.json", ["é"]),
        ],
    )
    def test_json_arrives_parsed_and_text_as_a_string(self, cli, given, arrives):
        (cli.project / "a.json").write_bytes('\ufeff[\r\n"é"\r\n]\r\n\r\n'.encode())
        assert cli.run("return args", "--args", given)["result"] == arrives

    @pytest.mark.parametrize(
        ("given", "message"), [('{"a": 1,, }', "line 1, column 9"), ("[" * 50_000, "200 levels")]
    )
    def test_text_that_only_starts_like_json_is_refused(self, cli, given, message):
        done = cli("run", cli.script(""), "--backend", "dry", "--args", given, exit=2)
        assert message in done.stderr and not cli.store.exists()

    def test_a_json_file_that_is_not_json_is_refused(self, cli):
        cli.write("a.json", '// files\n["a"]')
        done = cli("run", cli.script(""), "--backend", "dry", "--args", "@a.json", exit=2)
        assert "line 1, column 1" in done.stderr

    def test_a_slip_in_a_prompt_is_flagged_but_the_written_word_is_not(self, cli):
        body = """
            await agent(`Find undefined behaviour in ${args.file}`)
            await agent(`Review ${args.path} now`, { lable: 'x' })
            await agent(`Use ${args}`)
        """
        run = cli.run(body, "--args", '{"file": "x is undefined here"}')
        notices = [(event["code"], event["call"]) for event in of_kind(cli, run, "notice")]
        assert notices == [
            ("unknown-option", 2),
            ("undefined-in-prompt", 2),
            ("undefined-in-prompt", 3),
        ]


class TestSchemas:
    def test_every_rejected_output_and_its_errors_stay_readable(self, cli, api):
        run = cli.run(f"return agent('a [[bad=2]]', {{ schema: {SCHEMA} }})")
        rejected = of_kind(cli, run, "try_failed")
        assert len(rejected) == 2 and tokens(run) == served(api)
        assert all(
            "wrong" in str(e["output"]) and "'title'" in e["error"]["message"] for e in rejected
        )

    def test_an_invalid_schema_fails_before_any_request(self, cli, api):
        faults = [
            "{ type: 'strnig' }",
            "{ maxLenght: 3 }",
            "{ pattern: '(' }",
            "{ pattern: '(?au)a' }",
            f"{{ $ref: '{api.url}/schema.json' }}",
            f"{{ $ref: '{cli.write('other.json', '{}').as_uri()}' }}",
            "{ $ref: '#/definitions/nowhere' }",
        ]
        call = "agent('a', { schema: { type: 'object', properties: { a } } })"
        run = cli.run(f"await parallel([{', '.join(faults)}].map(a => () => {call}))", exit=3)
        assert [failed["kind"] for failed in run["failures"]] == ["invalid_schema"] * 7
        assert not api.requests

    def test_answers_are_read_as_claude_code_reads_them(self, cli, api):
        body = r"""
            const ask = (json, a, extra) => () =>
              agent(`[[json=${JSON.stringify({ a: json })} ]]`, { schema: { type: 'object', properties: { a }, ...extra } })
            return parallel([
              ask('5', { type: 'number' }),
              ask('[1]', { type: 'array' }),
              ask(5, { type: 'string' }),
              ask(null, { type: 'string', nullable: true }),
              ask('é', { type: 'string', pattern: '^\\p{L}$' }),
              ask('a\n', { type: 'string', pattern: '^a$' }),
              ...[{ é: 1 }, { é: 'x' }, { 1: 1 }].map(each =>
                ask(each, { patternProperties: { '^\\p{L}$': { type: 'number' } }, additionalProperties: false })),
              ask(0.3, { multipleOf: 0.1, maximum: 1e20 }),
              ask('é', { pattern: '^[^]$', not: { pattern: '\\w|[\\w-]' } }),
              ask(['x'], { prefixItems: [{ type: 'number' }] }, { $schema: 'https://json-schema.org/draft/2020-12/schema' }),
            ])
        """
        values = [each and each["a"] for each in cli.run(body, exit=3)["result"]]
        assert values == [5, [1], None, None, "é", None, {"é": 1}, None, None, 0.3, "é", None]
        assert cli("show", "last", "--json").json["calls"]["failed"] == 5


class TestWithoutATerminal:
    def test_it_stays_in_the_foreground_with_nobody_listening(self, cli, api):
        script = cli.script(fan_out(3, "`${i} [[delay=200]] ${i ? '' : '[[fail=400]]'}`"))
        with cli.start("run", script, stdin=subprocess.DEVNULL, start_new_session=True) as process:
            process.stdout.close()
            process.stderr.close()
            assert process.wait(timeout=60) == 3
        assert cli("show", "last", "--json").json["result"] == 2

    def test_output_that_cannot_be_written_gives_no_traceback_and_no_false_verdict(self, cli):
        with open(cli.script("return 1")) as unwritable:
            done = cli("run", "flow.js", "--backend", "dry", stdout=unwritable, exit=4)
        assert "next: flowtape resume" in done.stderr
        # The reader is gone before the command starts, which could otherwise write in time.
        reader, writer = os.pipe()
        os.close(reader)
        with open(writer, "wb") as broken:
            assert cli("audit", "last", stdout=broken, exit=141).stderr == ""
        assert cli("resume", "last", preexec_fn=lambda: os.close(2)).stdout == "1\n"

    def test_without_a_backend_it_lists_them(self, cli):
        assert "anthropic" in cli("run", cli.script(""), exit=2).stderr

    def test_no_credential_reaches_the_store_and_only_the_owner_can_read_it(self, cli, api):
        secrets = {"ANTHROPIC_API_KEY": "sk-canary-1", "OTHER": "canary-2"}
        secrets["ANTHROPIC_BASE_URL"] = api.url.replace("//", "//user:canary-3@")
        cli.run("await agent('a'); await agent('[[fail=400]]')", env=secrets, exit=3)
        for path in cli.store.rglob("*"):
            assert path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600)
            assert path.is_dir() or b"canary" not in path.read_bytes()

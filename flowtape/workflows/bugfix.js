export const meta = {
  name: 'bugfix',
  description: 'Make a failing test, find the cause, fix it, and prove the fix with the test',
  whenToUse: 'For a bug that a test can show. It edits files, commits nothing, and needs flowtape and --allow-exec. Args: the report, or { bug, test, check, maxRounds }.',
  needs: ['tools'],
  phases: [
    { title: 'Reproduce', detail: 'A test that is seen to fail' },
    { title: 'Diagnose', detail: 'Does it fail because of the bug, and what is the cause?' },
  ],
}

const TRIES_TO_REPRODUCE = 2

const { bug, test, check, maxRounds } = readArgs('bugfix', {
  bug: required(textArg()),
  test: textArg(),
  check: textArg(),
  maxRounds: countArg(3, 1, 10),
})
const failures = []

function reproduce(number, setback) {
  phase('Reproduce')
  const COMMAND = text("The project's usual test command, narrowed to this test. One program with its arguments: no shell, cd, pipe or variable.")
  return ask(
    `reproduce ${number}`,
    `Write a test that fails because of this bug, and do not fix the bug: ${bug}

Follow the project's tests for place and style, but keep it out of the file that will need the fix. Make it small and repeatable,
go through the real code, and assert the right behaviour, so that it will pass unchanged once the bug is gone. If a test already
fails for this reason, use that one. It is run for you afterwards${test ? `, with \`${test}\`` : ''}. If you may not edit files, you have not finished.
${setback ? `\nThe last try is still in the files, and must be mended or removed. ${setback}` : ''}`,
    { expected: text('Which test it is, and how it will fail.'), ...(!test && { command: COMMAND }) },
    { edits: true },
  )
}

function diagnose(number, expected, ran, files) {
  phase('Diagnose')
  return ask(
    `diagnose ${number}`,
    `Find the cause of this bug: ${bug}

Another agent wrote a test for it, and says: ${expected}
The files that it changed: ${files ? files.join(', ') || 'none' : 'not known'}
${describeRun(ran)}

First decide whether this failure is the bug. It is not if the test did not load or run, asserts the wrong thing, or fails through
an edit to the code under test. If it is, trace the wrong value back to where it first goes wrong, which is often not where it
shows. Look for other places that have the same mistake.`,
    {
      cause: text('The cause with file:line, or else why this failure is not the bug.'),
      fix: text('The smallest change that mends the cause everywhere, and which callers it affects.'),
      reproduces: { type: 'boolean', description: 'True if the test fails because of the bug.' },
    },
  )
}

// Gives the failing test and the diagnosis, or only the last setback.
async function findCause() {
  let setback = null
  for (let number = 1; number <= TRIES_TO_REPRODUCE; number++) {
    const written = await reproduce(number, setback)
    const ran = written && (await runCommand(`test ${number}`, test ?? written.command, { changes: true }))
    if (!ran) break
    // In a dry run every command passes. It goes on all the same, so that --estimate counts the later calls.
    if (!ran.exitCode && !written.expected.startsWith('dry-expected-')) {
      setback = `The test passed, so it does not show the bug. ${describeRun(ran)}`
      continue
    }
    const files = ran.changes?.map(file => file.path) ?? null
    const diagnosis = await diagnose(number, written.expected, ran, files)
    if (!diagnosis) break
    if (diagnosis.reproduces) return { failing: { command: ran.command, output: ran.output, files }, diagnosis }
    setback = `The test failed for another reason: ${diagnosis.cause}`
  }
  return { setback }
}

const { failing = null, diagnosis, setback = null } = await findCause()
const ending = (verdict, fix = null) => ({ verdict, test: failing, cause: diagnosis?.cause ?? null, setback, fix, failures })
if (!failing) return ending(failures.length ? 'incomplete' : 'not reproduced')

const fix = await runChild('until-green', {
  task: `Fix this bug: ${bug}

A test now shows it. Leave every test as it is, or it will prove nothing. Confirm this diagnosis before you rely on it.
The cause: ${diagnosis.cause}
The proposed fix: ${diagnosis.fix}`,
  check: check ? [failing.command, check] : failing.command,
  maxRounds,
})
if (fix?.verdict !== 'green') return ending(fix?.verdict === 'red' ? 'not fixed' : 'incomplete', fix)

// The proof is that the same test failed before an edit and passes after it. One that turns green by itself is flaky.
const isProven = fix.changed?.length && !fix.changedTests.length && !fix.changed.some(path => failing.files?.includes(path))
return ending(isProven ? 'fixed' : 'unproven', fix)

// flowtape puts here what this file uses of recorder/script/bundled_helpers.js.

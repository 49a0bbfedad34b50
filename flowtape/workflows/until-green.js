export const meta = {
  name: 'until-green',
  description: 'An agent works and a command judges, until the command passes',
  whenToUse: 'When a command can tell that the work is done. It edits files, and needs flowtape and --allow-exec. Args: the command, or { check, task, maxRounds }.',
  needs: ['tools'],
  phases: [
    { title: 'Check', detail: 'The command runs, with no model' },
    { title: 'Work', detail: 'An agent gets the task and the failure' },
  ],
}

// Tests, their data and their runners' settings, by the usual names.
const TEST_PATHS = [
  /(^|[/._-])(tests?|specs?|e2e|testing|testdata|fixtures|snapshots?|mocks)([/._-]|$)/i,
  /[a-z0-9](Tests?|Spec|IT)\.\w+$|(^|\/)[Tt]est[A-Z]|Tests\/|\.(snap|golden|feature|bats)$/,
  /(^|\/)(conftest\.py|pytest\.ini|tox\.ini|noxfile\.py|phpunit\.xml|\.rspec|\.mocharc|(jest|vitest|playwright|cypress|karma)\.conf)/,
]
const RUNS_SCRIPTS = /(^|\/)((ba|da|z)?sh|python[\d.]*|node|deno|bun|tsx|ruby|perl|php|lua|Rscript|pwsh|make|\w*test|jest|mocha|rspec)$/

const several = textsArg(undefined, 1, 5)
const { check, task, maxRounds } = readArgs('until-green', {
  check: required({ expects: `a command or ${several.expects}`, fits: value => several.fits([value].flat()) }),
  task: textArg(),
  maxRounds: countArg(5, 1, 50),
})
const commands = [check].flat()
const failures = []

// Gives the first command that fails, else the last.
async function runChecks(round) {
  phase('Check')
  let ran
  for (const [index, command] of commands.entries()) {
    ran = await runCommand(`check ${round}${commands.length > 1 ? `.${index + 1}` : ''}`, command, { changes: true })
    if (ran?.exitCode !== 0) break
  }
  return ran
}

// The files that differ between two checks, or null if that is not known. An agent's word is not asked.
function changedBetween(earlier, later) {
  if (!earlier?.changes || !later?.changes) return null
  const [before, after] = [earlier, later].map(ran => new Map(ran.changes.map(file => [file.path, `${file.status} ${file.version}`])))
  return [...new Set([...before.keys(), ...after.keys()])].filter(path => before.get(path) !== after.get(path)).sort()
}

function work(round, ran, history) {
  phase('Work')
  const earlier = history.map(each => `Round ${each.round}, after which the check still failed: ${each.summary.slice(0, 2000)}`)
  return delegate(
    `work ${round}`,
    `${task ?? 'Make the check pass.'}

This is round ${round} of at most ${maxRounds}. When you end, the check is run for you: ${commands.map(each => `\`${each}\``).join(', then ')}.
${ran.exitCode ? `It fails now. ${describeRun(ran)}` : 'It passes now, and must still pass when the task is done.'}
${earlier.length ? `\nThe edits of earlier rounds are still there. Undo those that did not help, and do not repeat them:\n${bullets(earlier)}\n` : ''}
Find the cause before you edit, and mend it for every input, not only those that are tested. Do not delete, skip or loosen a test
or the check unless the task asks for that. Each test that you touch is reported.
End with a few sentences on the cause and what you changed.`,
    { edits: true },
  )
}

// The first check costs nothing, and shows before any agent is paid whether the command can run.
const first = await runChecks(0)
const history = []
let last = first
let stopped = !first ? 'failure' : !first.exitCode && !task ? 'passed' : null
while (!stopped) {
  if (budget.remaining() === 0) {
    stopped = 'budget'
    break
  }
  const round = history.length + 1
  const summary = await work(round, last, history)
  // Also after a failure, which may have left edits behind.
  const ran = await runChecks(round)
  const changed = changedBetween(last, ran)
  history.push({ round, summary, changed, exitCode: ran?.exitCode ?? null })
  last = ran

  if (failures.length) stopped = 'failure'
  else if (!ran.exitCode) stopped = 'passed'
  else if (changed?.length === 0) stopped = 'no change'
  else if (round === maxRounds) stopped = 'maxRounds'
}

// A script that the command runs, as in `sh check.sh`, can be loosened like any test. What `mypy app.py` names is the work.
const named = commands
  .map(command => command.trim().split(/[\s'"=]+|::/))
  .flatMap(words => (words.some(word => RUNS_SCRIPTS.test(word)) ? words : words.slice(0, 1)))
  .map(word => word.replace(/^\.\//, ''))
const changed = changedBetween(first, last)
const changedTests = changed && changed.filter(path => named.includes(path) || TEST_PATHS.some(pattern => pattern.test(path)))
if (!changed) log('Which files changed is not known, so changed tests cannot be reported')
else if (changedTests.length) log(`The agent changed tests: ${changedTests.join(', ')}`)

const verdict = stopped === 'passed' ? 'green' : stopped !== 'failure' && last.exitCode ? 'red' : 'incomplete'
const lastCheck = last && { command: last.command, exitCode: last.exitCode, output: last.output }
return { verdict, stopped, rounds: history.length, changed, changedTests, lastCheck, history, failures }

// flowtape puts here what this file uses of recorder/script/bundled_helpers.js.

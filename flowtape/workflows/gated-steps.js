export const meta = {
  name: 'gated-steps',
  description: 'Run steps in order, each until its gate passes: a command, a judge or a panel',
  whenToUse: 'For a pipeline in which no step may go unchecked. Args: { task, steps: [{ name, prompt, readOnly, gate: { command, judge, panel } }], maxRounds }.',
  needs: ['tools'],
}

const STEP = {
  name: textArg(),
  prompt: required(textArg()),
  readOnly: flagArg(false),
  gate: required({ expects: '{ command, judge, panel }', fits: Boolean }),
}
const GATE = { command: textArg(), judge: textArg(), panel: textsArg([], 1, 5) }

const { task, steps: given, maxRounds } = readArgs('gated-steps', {
  task: textArg(),
  steps: required({ expects: '[1 to 20 steps]', fits: value => Array.isArray(value) && countArg(1, 1, 20).fits(value.length) }),
  maxRounds: countArg(3, 1, 10),
})
const steps = given.map((each, index) => {
  const step = readFields(`Step ${index + 1} of gated-steps`, STEP, each)
  const gateName = `The gate of step ${index + 1} of gated-steps`
  const { command, judge, panel } = readFields(gateName, GATE, step.gate)
  const lenses = judge ? [judge, ...panel] : panel
  if (!command && !lenses.length) throw new Error(`${gateName} takes a command, a judge or a panel, and has none.`)
  return { ...step, name: step.name ?? `step ${index + 1}`, command, lenses }
})
const repeated = steps.find((step, index) => steps.findIndex(other => other.name === step.name) < index)
if (repeated) throw new Error(`gated-steps takes steps with different names, and two are called "${repeated.name}".`)
const failures = []

// One for each step that began, so all but the last have passed.
const results = []

function brief(step) {
  const earlier = results.slice(0, -1).map(({ name, output }) => `The step "${name}" is done, and gave:\n<output>\n${output}\n</output>`)
  return [task && `The whole task: ${task}`, ...earlier, `This step, "${step.name}": ${step.prompt}`].filter(Boolean).join('\n\n')
}

const objections = ({ ran, reviews }) =>
  ran?.exitCode ? describeRun(ran) : bullets(reviews.filter(review => review?.verdict === 'fail').map(review => review.reasons))

function work(step, round, last) {
  const tests = [...(step.command ? [`\`${step.command}\` must exit with 0. It is run for you afterwards.`] : []), ...step.lenses]
  const again = round === 1 ? '' : `
This is round ${round}. The last round's edits, if any, are still there, and it gave:
<output>
${last.output}
</output>
It did not pass:
${objections(last.gate)}
Mend the cause of each objection, or show in your output why it is mistaken.
`
  return delegate(
    `${step.name}, round ${round}`,
    `${brief(step)}

Do this step and no later one. It will be checked as follows, and you may not weaken a check or a test to pass:
${bullets(tests)}
${again}
Your last message is the step's output, and all that later steps are told. Give the whole result, or the files that hold it
and what you did to each.`,
    { edits: !step.readOnly },
  )
}

// The command goes first, since it is free. Lenses ask different questions, so each must pass.
async function check(step, round, last) {
  const ran = step.command ? await runCommand(`command for ${step.name}, round ${round}`, step.command) : null
  if (step.command && ran?.exitCode !== 0) return { status: ran ? 'failed' : 'incomplete', ran, reviews: [] }
  const reviews = await parallel(
    step.lenses.map((lens, seat) => async () => {
      const before = last.gate?.reviews[seat]
      const review = await ask(
        `judge ${seat + 1} of ${step.name}, round ${round}`,
        `Judge another agent's work on one step. This is round ${round}.
${brief(step)}

Its output, which is only its own word:
<output>
${last.output}
</output>

Judge this alone: ${lens}
${before?.verdict === 'fail' ? `The last round failed for these reasons. See whether they still hold:\n${before.reasons}\n` : ''}
Look at the files yourself. Fail it only for a concrete defect that must be mended before anyone builds on it, never for taste.
If you cannot see the work, you have not finished.`,
        { reasons: text('What you checked. If it fails, each defect: where it is, and what would mend it.'), verdict: { enum: ['pass', 'fail'] } },
      )
      return review && { lens, ...review }
    }),
  )
  const isRejected = reviews.some(review => review?.verdict === 'fail')
  return { status: isRejected ? 'failed' : reviews.every(Boolean) ? 'passed' : 'incomplete', ran, reviews }
}

for (const step of steps) {
  phase(step.name)
  const result = { name: step.name, status: 'failed', rounds: 0, output: null, gate: null }
  results.push(result)
  while (result.status === 'failed' && result.rounds < maxRounds) {
    const output = await work(step, ++result.rounds, result)
    if (output !== null) {
      result.output = output
      result.gate = await check(step, result.rounds, result)
    }
    result.status = output === null ? 'incomplete' : result.gate.status
    log(`${step.name}, round ${result.rounds}: ${result.status}`)
  }
  if (result.status !== 'passed') break
}

const { status: verdict, output } = results.at(-1)
return { verdict, output: verdict === 'passed' ? output : null, steps: results, failures }

// flowtape puts here what this file uses of recorder/script/bundled_helpers.js.

export const meta = {
  name: 'bughunt',
  description: 'Hunt for bugs in rounds until nothing new turns up, and have sceptics test each one',
  whenToUse: 'For code as it stands. Args: where to look, or { scope, hunters, sceptics, maxRounds, quietRounds, readOnly }.',
  needs: ['tools'],
  phases: [
    { title: 'Hunt', detail: 'Hunters search, each in a different way' },
    { title: 'Triage', detail: 'Set aside what is already known' },
    { title: 'Verify', detail: 'Sceptics try to refute each new bug' },
  ],
}

// Each round takes the next few, so that a later round does not repeat the search of an earlier one.
const APPROACHES = [
  'Follow input from outside to where it is used. Try it empty, huge, malformed and in another language.',
  'Follow each failure: what is swallowed, half written, left open or retried twice?',
  'Look for shared state, and for two things that can happen in the other order.',
  'Compare what names, comments, documents and types promise with what the code does.',
  'Check limits and arithmetic: first and last items, zero, rounding, units and time zones.',
  'Find code that is written twice, or pairs such as read and write, and see where they disagree.',
  'Look at who may do what: missing checks, injection, and secrets that reach a log.',
  'Read the recent history, and the code that no test reaches.',
]
const MOST_PER_HUNTER = 5
const SEVERITIES = ['high', 'medium', 'low']

const { scope, hunters, sceptics, maxRounds, quietRounds = Math.min(2, maxRounds), readOnly } = readArgs('bughunt', {
  scope: textArg('the whole project'),
  hunters: countArg(4, 1, 8),
  sceptics: countArg(2, 1, 5),
  maxRounds: countArg(4, 1, 10),
  quietRounds: countArg(undefined, 1, 10),
  // Without it, a hunter may be granted a command, to try a bug out.
  readOnly: flagArg(true),
})
if (quietRounds > maxRounds) throw new Error(`bughunt takes no quietRounds above maxRounds, which is ${maxRounds}.`)
const failures = []

// ---- One round

const BUG = object({
  title: text(),
  file: text(),
  line: { type: 'integer', minimum: 1 },
  severity: { enum: SEVERITIES, description: 'high: wrong results, lost data or a breach; medium: a visible failure; low: minor.' },
  trigger: text('The input or sequence of events, and what then goes wrong.'),
  fix: text(),
})
// Every bug so far, refuted ones too. Otherwise each round would find those again.
const known = []
const headline = ({ file, line, title }) => `${file}:${line}: ${title}`

function hunt(round, seat) {
  const approach = APPROACHES[((round - 1) * hunters + seat) % APPROACHES.length]
  return ask(
    `hunter ${seat + 1} in round ${round}`,
    `Hunt for bugs in: ${scope}
This is round ${round}. Your approach: ${approach}

A bug is behaviour that its author would agree is wrong, and that you can say how to trigger. Leave out taste.
Give the worst ${MOST_PER_HUNTER} at most. Finding nothing is a good answer.

Already reported, so look elsewhere:
${known.map(bug => `- ${headline(bug)}`).join('\n') || 'nothing yet'}`,
    { bugs: { type: 'array', items: BUG, maxItems: MOST_PER_HUNTER } },
    { readOnly },
  )
}

// Returns the reports that are new. A repeat is filed under the bug that it repeats.
async function triage(round, reports) {
  const all = [...known, ...reports]
  const number = { type: 'integer', minimum: 1, maximum: all.length }
  const answer = !reports.length || all.length < 2 ? null : await ask(
    `triage in round ${round}`,
    `Which of the reports from number ${known.length + 1} on repeat an earlier one, so that one fix would settle both?
Being on the same line is not enough. When in doubt, it is no repeat. You need no tools.

${all.map((bug, index) => `${index + 1}. ${headline(bug)}. ${bug.trigger}`).join('\n')}`,
    { repeats: { type: 'array', items: object({ report: number, sameAs: number }) } },
  )
  const originals = [...known]
  const fresh = []
  for (const report of reports) {
    const repeat = answer?.repeats.find(each => each.report === originals.length + 1)
    const original = originals[repeat?.sameAs - 1] ?? originals.find(bug => headline(bug) === headline(report))
    if (original) original.duplicates.push(report)
    else fresh.push({ ...report, round, duplicates: [] })
    originals.push(original ?? fresh.at(-1))
  }
  return fresh
}

async function verify(bug, number) {
  const question = seat => `Someone claims this bug, and such claims are often wrong:
${headline(bug)}. ${bug.trigger}

${seat % 2 ? 'Look for what prevents it, or shows that it is intended: callers, checks, types and tests.' : 'Trace the trigger through the code, line by line.'}`
  Object.assign(bug, await vote(`bug ${number}`, sceptics, question, { readOnly }))
}

// ---- The rounds

let rounds = 0
let quiet = 0
let stopped = null
while (!stopped) {
  const round = ++rounds
  phase('Hunt')
  const hunts = await parallel(Array.from({ length: hunters }, (_, seat) => () => hunt(round, seat)))

  phase('Triage')
  const fresh = await triage(round, hunts.flatMap(answer => answer?.bugs ?? []))

  phase('Verify')
  await Promise.all(fresh.map((bug, index) => verify(bug, known.length + index + 1)))
  known.push(...fresh)
  const standing = fresh.filter(bug => bug.status !== 'refuted').length
  log(`Round ${round}: ${fresh.length} new, of which ${fresh.length - standing} refuted`)

  // A round is quiet only if every hunter came back.
  quiet = !standing && hunts.every(Boolean) ? quiet + 1 : 0
  if (quiet >= quietRounds) stopped = 'nothing new'
  else if (!hunts.some(Boolean)) stopped = 'every hunter failed'
  else if (budget.remaining() === 0) stopped = 'budget'
  else if (round >= maxRounds) stopped = 'maxRounds'
}

known.sort((a, b) => SEVERITIES.indexOf(a.severity) - SEVERITIES.indexOf(b.severity))
const { confirmed, unverified, refuted } = byStatus(known)
const thorough = stopped === 'nothing new' && !unverified.length && !failures.length
const verdict = confirmed.length ? 'bugs found' : thorough ? 'clean' : 'incomplete'
return { verdict, stopped, rounds, confirmed, unverified, refuted, failures }

// flowtape puts here what this file uses of recorder/script/bundled_helpers.js.

export const meta = {
  name: 'investigate',
  description: 'Gather evidence, form rival explanations, try to refute each, and report the cause',
  whenToUse: 'When something goes wrong and nobody knows why. It only reads. Args: the symptom, or { symptom, sources, explanations, sceptics, readOnly }.',
  needs: ['tools'],
  phases: [
    { title: 'Gather', detail: 'Facts from each source, with no theory yet' },
    { title: 'Explain', detail: 'Rival explanations, each with what would disprove it' },
    { title: 'Refute', detail: 'Sceptics test each explanation' },
    { title: 'Report', detail: 'The cause, or what would settle it' },
  ],
}

const SOURCES = [
  'the code: the path from the entry point to where the symptom shows, and every branch that could leave it',
  'the history: what changed on that path and when, in code, dependencies and lock files',
  'the surroundings: settings, defaults, versions and data that differ between where it works and where it does not',
  'the records: logs, traces, test output, and tests or comments that state the intended behaviour',
]
const ANGLES = [
  'Check its prediction, and look for the observation that would disprove it.',
  'Trace the mechanism from cause to symptom. Is every link there, and does the timing fit?',
  'Take each detail of the symptom, and each case that works. Does it account for all of them better than its rivals?',
]

const { symptom, sources, explanations, sceptics, readOnly } = readArgs('investigate', {
  symptom: required(textArg()),
  sources: textsArg(SOURCES, 1, 8),
  explanations: countArg(4, 2, 8),
  sceptics: countArg(3, 1, 5),
  readOnly: flagArg(true),
})
const failures = []

phase('Gather')
const FACT = object({ fact: text('One observation, with exact values.'), source: text('The file:line, commit or command that shows it.') })
const gathered = await parallel(
  sources.map((source, index) => () => ask(
    `gather ${index + 1}`,
    `Gather evidence about this symptom: ${symptom}
Others look elsewhere. You look at ${source}

Report only what you saw yourself, and offer no theory. What works, and what you expected and did not find, is evidence too.
If this source holds nothing, give no facts: you have still finished.`,
    { facts: { type: 'array', items: FACT, maxItems: 12 } },
    { readOnly },
  )),
)
const evidence = gathered.flatMap(answer => answer?.facts ?? [])
const brief = `The symptom: ${symptom}\n\nThe evidence:\n${bullets(evidence.map(({ fact, source }) => `${fact} (${source})`))}`

function ending(tested, report = null) {
  const sorted = byStatus(tested)
  // After any failure, the true cause may be the one that nobody proposed or tested.
  const verdict = failures.length ? 'incomplete' : sorted.confirmed.length ? 'cause found' : 'inconclusive'
  return { verdict, report, ...sorted, evidence, failures }
}
if (!evidence.length) return ending([])

phase('Explain')
const EXPLANATION = object({
  cause: text('The defect or condition itself, and not the place where it shows.'),
  mechanism: text('Each step from the cause to the symptom.'),
  prediction: text('Something not yet looked at that must be so if this is right, and where to look.'),
})
const proposed = await ask(
  'explain',
  `${brief}

Give rival explanations, the likeliest first. They must differ in cause, so that one observation could tell them apart.
Include one that holds if the obvious suspect is innocent. Others will test them, so do not settle on one.`,
  { explanations: { type: 'array', items: EXPLANATION, minItems: 2, maxItems: explanations } },
)
if (!proposed) return ending([])

phase('Refute')
const tested = await Promise.all(
  proposed.explanations.map(async (explanation, index, all) => {
    const question = seat => `Try to refute one explanation. Go to the sources yourself, since the evidence may be misreported.
${brief}

The explanation: ${explanation.cause}
Its mechanism: ${explanation.mechanism}
Its prediction: ${explanation.prediction}
Its rivals:
${bullets(all.filter(other => other !== explanation).map(other => other.cause))}

${ANGLES[seat % ANGLES.length]} That it could have happened does not confirm it.`
    return { ...explanation, ...(await vote(`explanation ${index + 1}`, sceptics, question, { readOnly })) }
  }),
)

phase('Report')
const outcome = ({ status, cause, mechanism, votes }) =>
  `${status.toUpperCase()}: ${cause}\n${mechanism}\n${bullets(votes.map(each => (each ? `${each.verdict}: ${each.evidence}` : 'a sceptic failed')))}`
const written = await ask(
  'report',
  `Write the Markdown report of an investigation, for the engineer who must act on it. You need no tools.
${brief}

What the sceptics made of each explanation:
${tested.map(outcome).join('\n\n')}

Start with the cause, but call nothing the cause unless it is CONFIRMED. If several are, say how they relate. If none is, say so,
and name the one observation that would best settle it. Then give the chain of evidence with its sources, what was ruled out
and why, what is still open, and the fix with a way to tell that it worked. ${failures.length} calls failed.`,
  { report: text() },
)
return ending(tested, written?.report)

// flowtape puts here what this file uses of recorder/script/bundled_helpers.js.

export const meta = {
  name: 'deep-research',
  description: 'Research a question from several angles, check each claim at its source, and write a cited report',
  whenToUse: 'For a question that no one source settles. Args: the question, or { question, sources, breadth, claims, maxRounds, readOnly }.',
  needs: ['tools'],
  phases: [
    { title: 'Plan', detail: 'Choose the angles, and later the gaps' },
    { title: 'Research', detail: 'One researcher for each angle' },
    { title: 'Check', detail: 'Someone else opens the source of each claim' },
    { title: 'Write', detail: 'A report from the claims that held' },
  ],
}

const { question, sources, breadth, claims: claimsPerAngle, maxRounds, readOnly } = readArgs('deep-research', {
  question: required(textArg()),
  sources: textArg('the web'),
  breadth: countArg(4, 1, 8),
  claims: countArg(5, 1, 10),
  maxRounds: countArg(2, 1, 5),
  readOnly: flagArg(true),
})
const failures = []

// ---- The steps

const angles = []
const claims = []
const withStatus = status => claims.filter(claim => claim.status === status)

function plan(round) {
  const task = round === 1
    ? 'Split it into angles that can be researched apart. Include one that looks for evidence against the likely answer.'
    : `Angles so far:\n${bullets(angles)}
Claims that held:\n${bullets(withStatus('supported').map(({ claim }) => claim))}
Give new angles only for gaps or contradictions that could change the answer. If there are none, give none.`
  return ask(
    `plan round ${round}`,
    `Plan research into this question: ${question}\n\n${task}\nWrite each angle as a question that stands alone. You need no tools.`,
    { angles: { type: 'array', items: text(), minItems: round === 1 ? 1 : 0, maxItems: breadth } },
  )
}

const CLAIM = object({
  claim: text('One statement that can be checked, with its date and figures.'),
  source: text('The URL or path that you opened.'),
  quote: text('The words there that support it.'),
})

function research(angle, number) {
  return ask(
    `research angle ${number}`,
    `The wider question is: ${question}
Research this part of it: ${angle}
Look in: ${sources}

Prefer primary and recent sources, and open each one that you cite. Never answer from memory: if you cannot
search or read, you have not finished. Give the ${claimsPerAngle} claims at most that matter most, contrary ones included.`,
    { claims: { type: 'array', items: CLAIM, maxItems: claimsPerAngle } },
    { readOnly },
  )
}

async function check(claim, label) {
  const answer = await ask(
    label,
    `Check a claim against its source. Open the source yourself, since the quotation may be wrong or out of context.
Claim: ${claim.claim}
Source: ${claim.source}
Quotation: ${claim.quote}

Say "supported" only if the source says this, with the same figures, dates and scope. If you cannot open it, you have not finished.`,
    {
      note: text('What the source says, and any reason to doubt it, such as age or interest.'),
      verdict: { enum: ['supported', 'unsupported'] },
    },
    { phase: 'Check', readOnly },
  )
  return { ...claim, status: answer?.verdict ?? 'unchecked', note: answer?.note }
}

// ---- The rounds. An angle's claims are checked as soon as it is done, without waiting for the others.

let rounds = 0
let stopped = 'maxRounds'
while (rounds < maxRounds) {
  phase('Plan')
  const planned = await plan(rounds + 1)
  const fresh = [...new Set(planned?.angles)].filter(angle => !angles.includes(angle))
  if (!fresh.length) {
    stopped = planned ? 'no gaps' : 'planning failed'
    break
  }
  rounds++
  const first = angles.length + 1
  angles.push(...fresh)

  phase('Research')
  const checked = await pipeline(
    fresh,
    (angle, _, index) => research(angle, first + index),
    (found, _, index) => parallel(found.claims.map((claim, nth) => () => check(claim, `check claim ${first + index}.${nth + 1}`))),
  )
  claims.push(...checked.flatMap(some => some ?? []))
  log(`Round ${rounds}: ${withStatus('supported').length} of ${claims.length} claims hold`)
  if (!checked.some(Boolean)) {
    stopped = 'every researcher failed'
    break
  }
}

// ---- The report. The script numbers the sources, so the writer cannot add one.

const [supported, unsupported, unchecked] = ['supported', 'unsupported', 'unchecked'].map(withStatus)
const cited = [...new Set(supported.map(claim => claim.source))]

phase('Write')
const written = !supported.length ? null : await ask(
  'write',
  `Answer this question in a Markdown report: ${question}

Use only these claims, which were checked at their sources. Cite each as [n], and add no list of sources. You need no tools.
${bullets(supported.map(({ claim, source, note }) => `[${cited.indexOf(source) + 1}] ${claim} (The checker's note: ${note})`))}

The angles were:
${bullets(angles)}

Start with the answer and how sure it is. Say where the sources disagree, and which angles remain open.
${unsupported.length} more claims did not hold, ${unchecked.length} could not be checked, and ${failures.length} calls failed.`,
  { report: text() },
)
const references = cited.map((source, index) => `${index + 1}. ${source}`).join('\n')
const report = written && `${written.report}\n\n## Sources\n\n${references}`
const verdict = failures.length ? 'incomplete' : report ? 'answered' : 'no evidence'
return { verdict, report, stopped, rounds, angles, supported, unsupported, unchecked, failures }

// flowtape puts here what this file uses of recorder/script/bundled_helpers.js.

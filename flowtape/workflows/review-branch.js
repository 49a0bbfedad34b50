export const meta = {
  name: 'review-branch',
  description: 'Review a branch by dimension, then have independent sceptics test each finding',
  whenToUse: 'Before merging. Args: a base such as "main", or { base, focus, dimensions, sceptics, maxFindings }.',
  needs: ['tools'],
  phases: [
    { title: 'Scope', detail: 'Pin the commit that the branch is compared with' },
    { title: 'Review', detail: 'One reviewer for each dimension' },
    { title: 'Merge', detail: 'Fold reports of the same defect into one' },
    { title: 'Verify', detail: 'Sceptics try to refute each finding' },
  ],
}

const DIMENSIONS = [
  'correctness: wrong logic, missed cases, and callers that the change breaks',
  'security: untrusted input, authorisation, secrets, and unsafe defaults',
  'failure: error paths, partial writes, races, retries, and leaked resources',
  'compatibility and cost: changed interfaces, stored formats, migrations, and work that grows too fast',
  'tests: changed behaviour that no test pins down, and tests that cannot fail',
]
// Sceptics that are asked the same question make the same mistake.
const ANGLES = [
  'Trace the scenario through the code, line by line. Does it end as claimed?',
  'Look for what prevents it: a caller, a type, a check elsewhere, or a setting.',
  'Find out whether it is intended, or was so before this branch: read the tests, comments and history.',
]
const SEVERITIES = ['high', 'medium', 'low']

// Agents put the base in a command, so it may be neither an option nor shell syntax.
const isRevision = value => typeof value === 'string' && /^[\p{L}\p{N}_@][\p{L}\p{M}\p{N}_@./~^+#{}-]*$/u.test(value)
const { base, focus, dimensions, sceptics, maxFindings } = readArgs('review-branch', {
  base: { expects: 'a branch or tag or commit', fits: isRevision },
  focus: textArg(),
  dimensions: textsArg(DIMENSIONS, 1, 10),
  sceptics: countArg(3, 1, 5),
  maxFindings: countArg(20, 1, 100),
})
const failures = []

// ---- Scope

phase('Scope')
const scope = await ask(
  'scope',
  `Establish what this branch changes. Compare it with ${base ?? "the repository's default branch (origin/HEAD, else main, else master)"}.
Get the commit from \`git merge-base BASE HEAD\`, and the files from \`git diff --name-only COMMIT\`, which includes
uncommitted edits. Run those two as they are, one at a time: other commands and $(...) may be denied.
If the base does not exist, do not choose another: you have not finished.`,
  {
    mergeBase: text('The hash of the commit, and nothing else.'),
    files: { type: 'array', items: text() },
    intent: text('What the change is meant to do, in two sentences.'),
  },
)
if (!scope?.files.length) {
  return { verdict: scope ? 'no changes' : 'incomplete', confirmed: [], unverified: [], refuted: [], failures }
}
const change = `The change is \`git diff ${scope.mergeBase}\` (${scope.files.length} files). Its purpose: ${scope.intent}`

// ---- Review

phase('Review')
const FINDING = object({
  title: text(),
  file: text(),
  line: { type: 'integer', minimum: 1 },
  severity: { enum: SEVERITIES, description: 'high: must not be merged; medium: will hurt someone; low: minor.' },
  scenario: text('The input or state, and what then goes wrong.'),
  fix: text(),
})
const reviews = await parallel(
  dimensions.map(dimension => async () => {
    const name = dimension.split(':')[0].slice(0, 40)
    const review = await ask(
      `review ${name}`,
      `Review a change along one dimension. Others cover the rest.
Your dimension is ${dimension}
${change}${focus ? `\nThe author asks for attention to: ${focus}` : ''}

Read the diff, then the code around it and its callers. Report only defects that this change brings in and
for which you can give a concrete scenario, worst first. Leave out taste. Finding nothing is a good answer.`,
      { findings: { type: 'array', items: FINDING, maxItems: 15 } },
    )
    return (review?.findings ?? []).map(finding => ({ ...finding, dimension: name }))
  }),
)
const rank = finding => SEVERITIES.indexOf(finding.severity)
const reports = reviews.flatMap(findings => findings ?? []).sort((a, b) => rank(a) - rank(b))
const describe = ({ file, line, title, scenario }) => `${file}:${line}: ${title}. ${scenario}`

// ---- Merge. This barrier is deliberate: each duplicate would cost a whole panel of sceptics.

phase('Merge')
const merged = reports.length < 2 ? null : await ask(
  'merge',
  `Which of these reports describe the same defect, so that one fix would settle them all?
Being on the same line is not enough. When in doubt, keep them apart. You need no tools.

${reports.map((report, index) => `${index + 1}. ${describe(report)}`).join('\n')}`,
  { groups: { type: 'array', items: { type: 'array', items: { type: 'integer', minimum: 1, maximum: reports.length } } } },
)
// The most severe report of a group stands for it. The others stay in the result, beneath it.
const groupOf = number => merged?.groups.find(group => group.includes(number))
const standing = new Map()
reports.forEach((report, index) => {
  const group = groupOf(index + 1) ?? index
  if (standing.has(group)) standing.get(group).duplicates.push(report)
  else standing.set(group, { ...report, duplicates: [] })
})
const findings = [...standing.values()]

// ---- Verify

phase('Verify')
async function verify(finding, index) {
  if (index >= maxFindings) return { ...finding, status: 'unverified', votes: [] }
  const question = seat => `A reviewer claims this defect, and reviewers are often wrong:
${describe(finding)}
${change}

${ANGLES[seat % ANGLES.length]}`
  return { ...finding, ...(await vote(`finding ${index + 1}`, sceptics, question)) }
}
if (findings.length > maxFindings) log(`Only the worst ${maxFindings} of ${findings.length} findings go to the sceptics`)
const { confirmed, unverified, refuted } = byStatus(await Promise.all(findings.map(verify)))

const verdict = confirmed.length ? 'defects found' : unverified.length || failures.length ? 'incomplete' : 'clean'
return { verdict, mergeBase: scope.mergeBase, confirmed, unverified, refuted, failures }

// flowtape puts here what this file uses of recorder/script/bundled_helpers.js.

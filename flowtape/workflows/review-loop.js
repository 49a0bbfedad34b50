export const meta = {
  name: 'review-loop',
  description: 'One backend reviews and another fixes, until nothing of top priority is left',
  whenToUse: 'To finish a change. It edits files. Args: what to review, or { target, reviewer, fixer, threshold, test, maxRounds }.',
  needs: ['tools'],
  phases: [
    { title: 'Review', detail: 'A fresh reviewer reads the work as it now stands' },
    { title: 'Fix', detail: 'One fixer mends, or disputes, each blocking issue' },
  ],
}

const PRIORITIES = ['high', 'medium', 'low']
// The others have no tools, so they could neither read the code nor change it.
const BACKENDS = ['claude', 'codex', 'gemini', 'opencode', 'acp', 'command']

const BRANCH =
  'all that this branch changes, uncommitted edits and new files included (run `git merge-base BASE HEAD` with' +
  ' origin/HEAD, main or master, then `git diff COMMIT`, then `git status --short`)'
const { target, reviewer, fixer, threshold, test, maxRounds } = readArgs('review-loop', {
  target: textArg(BRANCH),
  reviewer: choiceArg(undefined, BACKENDS),
  fixer: choiceArg(undefined, BACKENDS),
  threshold: choiceArg('high', PRIORITIES),
  test: textArg(),
  maxRounds: countArg(3, 1, 10),
})
if (reviewer === fixer) log('One backend both reviews and fixes. For a second opinion, pass { "reviewer": "codex" } or the like.')
const failures = []

// ---- The two roles

const ISSUE = object({
  title: text(),
  file: text(),
  line: { type: 'integer', minimum: 1 },
  priority: { enum: PRIORITIES, description: 'high: wrong results, lost data, a breach or a broken build; medium: will hurt someone; low: minor.' },
  scenario: text('The input or state, and what then goes wrong.'),
})
const history = []
const describe = ({ file, line, title, scenario }) => `${file}:${line}: ${title}. ${scenario}`

function review(round) {
  const earlier = history.map(issue => `- ${describe(issue)}\n  The fixer, in round ${issue.round}: ${issue.action}. ${issue.note}`)
  return ask(
    `review ${round}`,
    `Review this, as it stands now: ${target}
Report defects for which you can give a concrete scenario, worst first. Leave out taste.
Finding nothing is a good answer.

Earlier issues follow. Do not take the fixer's word: report again each one that still stands, and whatever a fix broke.
Let a disputed one go if the fixer is right.
${earlier.join('\n') || 'There are none: this is the first review.'}`,
    { issues: { type: 'array', items: ISSUE, maxItems: 20 } },
    { backend: reviewer },
  )
}

// One fixer for all issues, because several would edit the same files at once.
function fix(round, issues) {
  const outcome = object({
    issue: { type: 'integer', minimum: 1, maximum: issues.length },
    action: { enum: ['fixed', 'disputed'] },
    note: text('What you changed, or why the reviewer is wrong.'),
  })
  return ask(
    `fix ${round}`,
    `Review ${round} of ${target} raised these issues:
${issues.map((issue, index) => `${index + 1}. ${describe(issue)}`).join('\n')}

Confirm each one in the code, then mend its cause with the smallest change that does so. If one is mistaken, dispute it.
Change nothing else, and weaken no test. If you may not edit files, you have not finished.
${test ? `Then run \`${test}\`, and mend what you broke.` : ''}`,
    { outcomes: { type: 'array', items: outcome } },
    { backend: fixer, edits: true },
  )
}

// ---- The loop. It ends on a review, so no fix is taken on trust.

const blocks = issue => PRIORITIES.indexOf(issue.priority) <= PRIORITIES.indexOf(threshold)
let issues = []
let rounds = 0
const ending = verdict => ({
  verdict,
  rounds,
  blocking: issues.filter(blocks),
  minor: issues.filter(issue => !blocks(issue)),
  history,
  failures,
})

while (true) {
  phase('Review')
  const reviewed = await review(rounds + 1)
  if (!reviewed) return ending('incomplete')
  issues = reviewed.issues
  const blocking = issues.filter(blocks)
  log(`Review ${rounds + 1}: ${blocking.length} blocking, ${issues.length - blocking.length} minor`)
  if (!blocking.length) return ending('clean')
  if (rounds === maxRounds) return ending('issues remain')

  phase('Fix')
  const fixed = await fix(++rounds, blocking)
  if (!fixed) return ending('incomplete')
  blocking.forEach((issue, index) => {
    const { action = 'skipped', note = '' } = fixed.outcomes.find(each => each.issue === index + 1) ?? {}
    history.push({ ...issue, round: rounds, action, note })
  })
}

// flowtape puts here what this file uses of recorder/script/bundled_helpers.js.

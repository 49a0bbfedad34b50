export const meta = {
  name: 'plan-hunter',
  description: 'Draft plans from different priorities, have judges score them, and merge the best',
  whenToUse: 'When a task could be done in several ways. It only reads. Args: the task, or { task, priorities, judges }.',
  needs: ['tools'],
  phases: [
    { title: 'Draft', detail: 'One plan for each priority' },
    { title: 'Judge', detail: 'Each judge scores every draft' },
    { title: 'Merge', detail: 'The winner, with what the others did better' },
  ],
}

const PRIORITIES = [
  'the smallest change that does the whole task, with what the project already has',
  'the least risk: steps that can each be shipped and undone, with the most doubtful one tried first',
  'the user: start from the interface that they would want, and work back',
  'the next two years: the design that will be easiest to understand and to change',
]

const { task, priorities, judges } = readArgs('plan-hunter', {
  task: required(textArg()),
  priorities: textsArg(PRIORITIES, 2, 8),
  judges: countArg(3, 1, 5),
})
const failures = []
const ending = (drafts, merged) => ({
  verdict: failures.length ? 'incomplete' : 'planned',
  plan: merged?.plan ?? null,
  questions: merged?.questions ?? [],
  drafts,
  failures,
})

phase('Draft')
const answers = await parallel(
  priorities.map((priority, index) => () => ask(
    `draft ${index + 1}`,
    `Plan this task: ${task}
Others plan it from other priorities. Where goals conflict, yours is ${priority}

Read the code that it touches first, and name only files and functions that you have seen or would add. Give the approach,
the steps in order with a way to check each, what you leave out, and the risks. Mark what you assume. Do not name your priority.`,
    { plan: text('In Markdown, at most two pages.') },
  )),
)
const drafts = answers.flatMap((answer, index) => (answer ? [{ name: 'ABCDEFGH'[index], priority: priorities[index], ...answer }] : []))
if (!drafts.length) return ending(drafts)
const quote = ({ name, plan }) => `<plan name="${name}">\n${plan}\n</plan>`

phase('Judge')
const MARK = object({ strength: text('Its best idea.'), flaw: text('Its worst flaw, with file:line.'), score: { type: 'integer', minimum: 1, maximum: 10 } })
const cards = await parallel(
  Array.from({ length: judges }, (_, seat) => () => {
    // Judges favour what they read first, so each starts at another draft.
    const order = drafts.map((_, index) => drafts[(index + seat) % drafts.length])
    return ask(
      `judge ${seat + 1}`,
      `You are judge ${seat + 1}. Score these plans for the task: ${task}

${order.map(quote).join('\n\n')}

Check what they say about the code against the code. Weigh, in this order: whether it would work, whether it does the whole
task, its risk, and its cost to build and keep. Length and confidence earn nothing.
1 to 3 would not work, 4 to 6 needs rethinking in part, 7 or 8 needs small changes, and 9 or 10 can be followed as it is.`,
      // One property for each draft, so that no judge can skip one or score it twice.
      Object.fromEntries(order.map(draft => [draft.name, MARK])),
    )
  }),
)
const returned = cards.filter(Boolean)
if (returned.length <= judges / 2) return ending(drafts)
for (const draft of drafts) {
  draft.marks = returned.map(card => card[draft.name])
  draft.score = draft.marks.reduce((sum, mark) => sum + mark.score, 0) / returned.length
}
drafts.sort((a, b) => b.score - a.score)

phase('Merge')
const judged = draft => `${quote(draft)}
It scored ${draft.score.toFixed(1)} of 10:
${bullets(draft.marks.map(mark => `Strength: ${mark.strength} Flaw: ${mark.flaw}`))}`
const merged = await ask(
  'merge',
  `Write the final plan for this task: ${task}

${drafts.map(judged).join('\n\n')}

Build on plan ${drafts[0].name}, which scored best. Mend each flaw that the judges found in it, and take from the others only what
fits its approach: a blend of two designs is worse than either. The reader has seen no draft. End with the alternatives
that you turned down, and why.`,
  { plan: text('In Markdown.'), questions: { type: 'array', items: text('A decision that only the person who asked can make.') } },
)
return ending(drafts, merged)

// flowtape puts here what this file uses of recorder/script/bundled_helpers.js.

export const meta = {
  name: 'docs',
  description: "Document a feature in the project's style, and check the examples and links",
  whenToUse: 'For a feature whose documentation is missing or stale. It edits files and commits nothing. Args: the feature, or { feature, audience, check, maxRounds }.',
  needs: ['tools'],
  phases: [{ title: 'Survey', detail: 'What the feature does, and how the project writes' }],
}

const { feature, audience, check, maxRounds } = readArgs('docs', {
  feature: required(textArg()),
  audience: textArg('a user of the project who is new to this feature'),
  check: textArg(),
  maxRounds: countArg(3, 1, 10),
})
const failures = []

phase('Survey')
const [behaviour, style] = await parallel([
  () => ask(
    'find the behaviour',
    `Find out what this feature does, for someone who will document it: ${feature}

Take it from the code and the tests, since existing documents may be stale. Cover what it is for, how it is invoked, each option
with its default, its errors and limits, and real uses that would make good examples. If the project has no such feature, give no facts.`,
    { facts: { type: 'array', items: text('One fact, with file:line.'), maxItems: 60 } },
  ),
  () => ask(
    'find the style',
    `Find out how this project writes documentation, for someone who will document: ${feature}

Read any style guide and two or three good pages. Say which file this belongs in, which pages mention it already, which index must
link to it, and which files are generated. Describe the markup, voice, headings, terms and form of examples.
If there is no documentation yet, propose the plainest place for it.`,
    { conventions: text('With the paths of the pages to imitate.') },
  ),
])
if (!behaviour?.facts.length || !style) return { verdict: failures.length ? 'incomplete' : 'not found', summary: null, checked: checkedBy(), steps: [], failures }

const write = {
  name: 'write',
  prompt: `Write or update the documentation. The reader is ${audience}.
Lead with what the feature is for and the shortest example that works, then give the reference. Update an existing page before
you add one, correct the pages that contradict it, and link it from the index. Confirm each fact in the code, and change no behaviour.
Show only output that you saw, or that a test asserts. Report each file that you changed, which examples you ran, if any,
and anything in the code that looked like a bug.

What it does:
${bullets(behaviour.facts)}

How this project writes:
${style.conventions}`,
  gate: {
    command: check,
    panel: [
      'Is it true and complete? Check each name, default, limit and error against the code, and look for an option that it leaves out.',
      'Does each example work as written? Follow its imports, commands, flags and shown output through the code, as a reader with nothing else set up. List every example with the code that bears it out. You run nothing, so do not say that one ran.',
      "Does each link lead somewhere? Open every relative path and find every anchor; outside URLs need only be well formed. List every link with what you found, and each outside URL as not opened. Is the page linked from the index, and in the project's style?",
    ],
  },
}
const gated = await runChild('gated-steps', { task: `Document ${feature}`, steps: [write], maxRounds })
const verdict = { passed: 'documented', failed: 'issues remain' }[gated?.verdict] ?? 'incomplete'
return { verdict, summary: gated?.steps[0].output ?? null, checked: checkedBy(gated?.steps[0]), steps: gated?.steps ?? [], failures }

// flowtape puts here what this file uses of recorder/script/bundled_helpers.js.

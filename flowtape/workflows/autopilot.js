export const meta = {
  name: 'autopilot',
  description: 'Plan a task, have critics attack the plan, implement it, then review and mend the result',
  whenToUse: 'For a task that is clear enough to hand over. It edits files and commits nothing. Args: the task, or { task, check, maxRounds }.',
  needs: ['tools'],
}

const { task, check, maxRounds } = readArgs('autopilot', {
  task: required(textArg()),
  check: textArg(),
  maxRounds: countArg(3, 1, 10),
})
const failures = []

const plan = {
  name: 'plan',
  readOnly: true,
  prompt: `Write a plan that another engineer could follow without asking you anything.
Read the project's guidance, the code that the task touches, its callers and its tests. Look for what already does part of the job.
Give what must be true when the task is done, the changes file by file, the tests that will show it, and what you leave out.
Where the task can be read in two ways, choose the smaller and say so. List the files that \`git status --short\` shows as
changed already: that is someone's work, which must be kept.`,
  gate: {
    panel: [
      'Would the plan work? Attack it: look up each file, function and behaviour that it relies on, and find the one that is not as it says.',
      'Does the plan do all of the task and no more? Look for a requirement that it drops, and for new code where the project has some that would do.',
      'What would the plan break? Look at callers, stored data, public interfaces, security and error paths, and at whether its tests would notice.',
    ],
  },
}
const implement = {
  name: 'implement',
  prompt: `Carry out the plan, with its tests, in the style of the code around it. Leave no stub and change nothing unrelated.
Where the code proves the plan wrong, do what the task needs. Report each file that you changed, each departure from the plan,
and which tests you ran, if any.`,
  gate: {
    command: check,
    panel: [
      'Is the change correct? Read `git diff HEAD` and the new files in `git status --short`, then the callers. Look for an input or a state with which it goes wrong or is unsafe.',
      'Is the task done? Find the code for each thing that the task and the plan promise. Look for stubs, unrelated edits, and earlier work that was overwritten.',
      'Would the tests fail if the change were wrong? Look for new behaviour that no test pins down, and for tests that were weakened, skipped or removed.',
    ],
  },
}

const gated = await runChild('gated-steps', { task, steps: [plan, implement], maxRounds })
const [planned, built] = gated?.steps ?? []
const verdict = { passed: 'done', failed: built ? 'issues remain' : 'plan rejected' }[gated?.verdict] ?? 'incomplete'
return { verdict, plan: planned?.output ?? null, summary: built?.output ?? null, steps: gated?.steps ?? [], failures }

// flowtape puts here what this file uses of recorder/script/bundled_helpers.js.

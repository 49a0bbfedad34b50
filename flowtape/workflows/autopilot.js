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

// ---- Generated from flowtape's workflows/shared/helpers.js, so that this file runs alone.

// Plain text stands for the first argument.
function readArgs(workflowName, rules) {
  return readFields(workflowName, rules, typeof args === 'string' ? { [Object.keys(rules)[0]]: args.trim() } : (args ?? {}))
}

// Checks an object against a rule for each field, and fills in the defaults.
function readFields(owner, rules, given) {
  const names = Object.keys(rules)
  const usage = names.map(name => `${name}${rules[name].required ? '' : '?'}: ${rules[name].expects}`).join(', ')
  const refuse = problem => {
    throw new Error(`${problem}. ${owner} takes { ${usage} }.`)
  }
  if (!given || typeof given !== 'object' || Array.isArray(given)) refuse(`${JSON.stringify(given)} is not an object`)
  for (const [name, value] of Object.entries(given)) {
    if (!names.includes(name)) refuse(`There is no argument "${name}"`)
    if (value !== undefined && !rules[name].fits(value)) refuse(`${name} cannot be ${JSON.stringify(value)}`)
  }
  for (const name of names) if (rules[name].required && given[name] === undefined) refuse(`"${name}" is missing`)
  return Object.fromEntries(names.map(name => [name, given[name] ?? rules[name].fallback]))
}

function required(rule) {
  return { ...rule, required: true }
}

function textArg(fallback) {
  return { fallback, expects: 'text', fits: value => typeof value === 'string' && value.trim() !== '' }
}

function countArg(fallback, least, most) {
  return { fallback, expects: `${least} to ${most}`, fits: value => Number.isInteger(value) && value >= least && value <= most }
}

function fail(call, reason) {
  failures.push({ call, reason })
  return null
}

// Runs a child workflow, whose failures become this one's. Gives null if it throws.
async function runChild(name, childArgs) {
  try {
    const result = await workflow(name, childArgs)
    failures.push(...result.failures)
    return result
  } catch (error) {
    return fail(name, error.message)
  }
}

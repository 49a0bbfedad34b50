export const meta = {
  name: 'bughunt-lite',
  description: 'One fixed round of bughunt: three hunters, and two sceptics for each bug',
  whenToUse: 'For a quick look at code as it stands, in at most 34 calls. Args: where to look, or { scope }.',
  needs: ['tools'],
}

const { scope } = readArgs('bughunt-lite', { scope: textArg() })
return workflow('bughunt', { scope, hunters: 3, sceptics: 2, maxRounds: 1 })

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

function textArg(fallback) {
  return { fallback, expects: 'text', fits: value => typeof value === 'string' && value.trim() !== '' }
}

export const meta = {
  name: 'write',
  description: 'A model writes a workflow, and repairs it from what flowtape finds',
}

// `flowtape write` checks each answer, and resumes this run with one more entry in `problems`.
const { brief, problems, rounds, chosen } = args

const answers = []
for (let round = 0; round <= problems.length && round < rounds; round++) {
  const repair = round === 0 ? '' : `

# Your last answer

${answers[round - 1]}

# What flowtape found in it

${problems[round - 1]}

Answer with the whole corrected script.`
  const answer = await agent(brief + repair, { label: round ? `repair ${round}` : 'write' })
  if (answer === null) throw new Error('The model gave no answer.')
  answers.push(answer)
}
if (problems.length === rounds && chosen === null) {
  throw new Error(`No script passed in ${rounds} rounds. The last one:\n${problems.at(-1)}`)
}
return answers.at(chosen ?? -1)

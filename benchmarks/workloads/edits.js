export const meta = { name: 'edits', description: 'Each agent edits a file, then a person is asked' }

const each = (count, call) => parallel(Array.from({ length: count }, (_, number) => () => call(number)))

const answers = await each(args.agents ?? 0, number => agent(`Review ${number % 30}/${number}.py`))
const checks = await each(args.commands ?? 0, number => agent(`echo ${number}`, { backend: 'exec' }))
if (args.asks) await agent('Merge these?', { backend: 'human' })
return { answers: answers.length, passed: checks.filter(check => check?.exitCode === 0).length }

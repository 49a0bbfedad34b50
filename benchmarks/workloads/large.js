export const meta = { name: 'large', description: 'Long prompts and results, of which it keeps none' }

const words = 'Review this change for faults, and say what you find. '
const filler = words.repeat(Math.ceil(args.prompt / words.length)).slice(0, args.prompt)
const text = { type: 'string', minLength: args.result }
const schema = { type: 'object', required: ['text'], properties: { text } }
const ask = number => agent(`${args.task} ${number}: ${filler}`, { schema }).then(found => found.text.length)

let total = 0
if (args.shape === 'sequence') {
  for (let number = 0; number < args.calls; number++) total += await ask(number)
} else {
  const lengths = await parallel(Array.from({ length: args.calls }, (_, number) => () => ask(number)))
  total = lengths.reduce((a, b) => a + b)
}
return total

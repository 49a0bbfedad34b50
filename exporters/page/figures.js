// Numbers as people read them. They are written as the commands write them.

const SECOND = 1e6
const NO_USAGE = { input_tokens: 0, output_tokens: 0, cache_read_tokens: 0, priced_usd: 0, priced: true, complete: true }

// Python rounds a number that lies exactly between two others to the even one.
const fixed = digits => new Intl.NumberFormat('en-US', { minimumFractionDigits: digits, maximumFractionDigits: digits, roundingMode: 'halfEven' }).format
const [whole, tenths, cents, fractions] = [0, 1, 2, 4].map(digits => {
  const format = fixed(digits)
  // Intl would round the shortest decimal that stands for the number, and not its exact value.
  return number => format(number.toFixed(60))
})
const short = new Intl.NumberFormat('en-US', { notation: 'compact', minimumFractionDigits: 1, maximumFractionDigits: 1 }).format
const compact = number => (number < 1000 ? whole(number) : short(number))
const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? '' : 's'}`
const percent = (part, total) => `${total > 0 ? Math.round((100 * part) / total) : 0}%`
const sum = (items, of) => items.reduce((total, item) => total + of(item), 0)
const tokensOf = usage => usage.input_tokens + usage.output_tokens
const dollars = amount => `$${(amount > 0 && amount < 1 ? fractions : cents)(amount)}`

// Within a run, milliseconds tell calls apart.
function duration(time) {
  const seconds = Math.max(0, time) / SECOND
  return seconds < 0.9995 ? `${+(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)}ms` : runTime(time)
}

function runTime(time) {
  const seconds = Math.max(0, time) / SECOND
  if (seconds < 59.95) return `${tenths(seconds)}s`
  const rounded = Math.round(seconds), minutes = Math.floor(rounded / 60)
  const two = number => String(number).padStart(2, '0')
  return minutes < 60 ? `${minutes}m${two(rounded % 60)}s` : `${Math.floor(minutes / 60)}h${two(minutes % 60)}m`
}

function tokens(usage, format = whole) {
  if (usage.complete) return format(tokensOf(usage))
  return tokensOf(usage) ? `≥${format(tokensOf(usage))}` : 'unknown'
}

function cost(usage) {
  if (!usage.priced || !(usage.complete || tokensOf(usage))) return 'unknown'
  return `${usage.complete ? '' : '≥'}${dollars(+usage.priced_usd.toFixed(10))}`
}

function usageOf(calls) {
  const add = name => sum(calls, call => call.usage[name]), all = name => calls.every(call => call.usage[name])
  return Object.fromEntries(Object.entries(NO_USAGE).map(([name, none]) => [name, (none ? all : add)(name)]))
}

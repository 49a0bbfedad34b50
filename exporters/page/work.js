// What a call's agent did: its requests, its tries with their tools and transcripts, and its patch.

const MOST_TURNS = 200
const MOST_COLUMNS = 120

const leftOut = what => keyed(what, element('p.note.left-out', `${what} is left out. `, element('code', 'view --transcripts'), ' adds it.'))

/** A column for each request, as high as its input. */
function contextChart(tries) {
  // A total of several requests says nothing of their sizes.
  const requests = tries.flatMap(each => each.requests)
    .map(([input, cached, output, price, isTotal], index) => ({ number: index + 1, input, cached, output, price, isTotal }))
    .filter(each => each.input && !each.isTotal)
  if (!requests.length) return null
  const largest = group => group.reduce((most, each) => (each.input > most.input ? each : most))
  const peak = largest(requests).input
  const groups = Map.groupBy(requests, (_, index) => Math.floor(index / Math.ceil(requests.length / MOST_COLUMNS)))
  const columns = [...groups.values()].map(largest).map(({ number, input, cached }) => {
    const fromCache = element('i'), column = element('span', fromCache)
    column.style.height = percent(input, peak)
    fromCache.style.height = percent(cached, input)
    return having(column, { title: `Request ${number}: ${whole(input)} tokens, of which ${whole(cached)} cached` })
  })
  const cellsOf = each => [each.number, whole(each.input), whole(each.cached), whole(each.output), each.price === null ? 'unknown' : dollars(each.price)]
  return part('Context by request',
    requests.length > 1 && [element('div.context', columns),
      element('ul.legend', element('li', element('i.bar.done'), 'read from the cache'), element('li', element('i.bar.critical'), 'new'))],
    folded(() => `${count(requests.length, 'request')}, ${requests.length > 1 ? 'the largest ' : ''}with ${whole(peak)} tokens`,
      () => table(['Request', 'Input', 'Cached', 'Output', 'Cost'], requests, cellsOf)))
}

function describeTry({ backend, started_at: started, ended_at: ended, requests, error, rejected, tools, transcript, turns }, index, isToldAbove) {
  const took = ended ? duration(ended - started) : 'not ended'
  const toolLines = () => tools.map(([name, summary, state, writes]) => element('p.tool', element('code', name), ' ', own(summary), ' ',
    writes && element('span.tag', 'writes'), state !== 'done' && element(`span.tag.${state}`, state)))
  return element('li',
    element('p', element('strong', `Try ${index + 1}`), ' ',
      element('span.note', dotted([backend, took, requests.length && count(requests.length, 'request'), error?.kind]))),
    error && !isToldAbove && element('p.problem', error.message),
    rejected && foldedValue('Rejected output', rejected),
    turns?.length
      ? [conversation(turns), tools.length > 0 && keyed('tools', folded(() => `${count(tools.length, 'tool call')} in short`, toolLines))]
      : toolLines(),
    transcript && !turns && (isServed || run.transcripts ? element('p.note', `${transcript} is not in the run's folder.`) : leftOut('The transcript')))
}

function conversation(turns) {
  const showAll = ({ target }) => showInFull(target.parentNode)
  const rest = turns.length > MOST_TURNS && button('button.link', showAll, `Show all ${whole(turns.length)} turns`)
  return having(element('div.turns', turns.slice(0, MOST_TURNS).map(describeTurn), rest), { inFull: () => turns.map(describeTurn) })
}

/** A tool's input has named parts, of which the first is mostly its path or its command. */
function describeTurn({ role, name, parts }) {
  const texts = () => parts.map(([field, value]) => [field !== '' && element('p.field', field), block(value)])
  if (role === 'agent') return element('div.turn.agent', texts())
  const gist = (parts[0]?.[1].text ?? '').slice(0, 300).replace(/\s+/g, ' ')
  return element(`div.turn.${role}`, folded(() => [element('span.role', name || role), own(gist)], texts))
}

function describePatch({ text, warnings }) {
  const kinds = [[/^diff --git /, 'file'], [/^(\+\+\+ |--- ("?a\/|\/dev\/null)|index |@@)/, 'note'], [/^\+/, 'added'], [/^-/, 'removed']]
  const lineOf = line => element(`span.line.${kinds.find(([start]) => start.test(line))?.[1] ?? 'same'}`, apart(line, /(?<=^.)(.+)/))
  return part('Patch', warnings.map(each => element('p.problem', each)),
    text !== '' && element('div.patch', block({ text, json: true }, shown => shown.split(/(?<=\n)/).map(lineOf))))
}

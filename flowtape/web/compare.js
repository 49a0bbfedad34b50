// Two runs side by side, as `flowtape diff` pairs their calls.

const MOST_CHANGES = 200

function change(old, latest, format) {
  const size = +Math.abs(latest - old).toFixed(10)
  return old !== null && latest !== null && size > 0 && element(`span.change.${latest > old ? 'up' : 'down'}`, latest > old ? '+' : '−', format(size))
}

const costChange = (...usages) => change(...usages.map(usage => (usage?.complete && usage.priced ? usage.priced_usd : null)), dollars)
const both = (name, old, latest, delta) => element('div.both', element('h3', name), element('div', old), element('div', latest, delta))
const titled = (title, ...children) => element('section.card.sides', element('h2', title), ...children)
const textBlock = text => block(typeof text === 'string' ? { text } : text)

function figuresOfBoth({ diff: { old, new: latest }, totals }, ids) {
  const row = (name, text, delta) => both(name, text(old, 0), text(latest, 1), delta)
  return element('section.card.sides',
    row('Run', (side, at) => [link('a.run', pageOf(ids[at]), own(side.name)), element('div', element('code.note', ids[at]))]),
    row('Status', side => [statusPill(side.status), side.error && textBlock(side.error)]),
    row('Answered by', side => side.answered_by.map(each => [each.backend, each.model].join(' ').trim()).join(', ') || 'nothing'),
    row('Calls', side => whole(side.calls), change(old.calls, latest.calls, whole)),
    row('Time', side => runTime(side.seconds * SECOND), change(old.seconds * SECOND, latest.seconds * SECOND, runTime)),
    row('Tokens', (_, at) => tokens(totals[at]), change(...totals.map(total => (total.complete ? tokensOf(total) : null)), whole)),
    row('Cost', (_, at) => cost(totals[at]), costChange(...totals)))
}

function phasesOfBoth(phases) {
  const names = new Set(phases.flat().map(row => row.phase))
  return [...names].some(Boolean) && titled('Cost by phase', [...names].map(name => {
    const rows = phases.map(side => side.find(row => row.phase === name)?.spent)
    return both(own(name ?? 'No phase'), ...rows.map(row => (row ? cost(row) : '-')), costChange(...rows))
  }))
}

/** Its prompts and results are fetched when it is opened. */
function changedCall(kind, call, ids) {
  const words = [call.asked, call.files, call.result && `result: ${call.result}`].filter(Boolean).join('; ')
  const node = element('details', element('summary', element(`span.field.${kind}`, kind), brief(call.label), element('span.note', sentence(words))))
  const open = async () => {
    const numbers = [call.old, call.new]
    const query = new URLSearchParams({ old: ids[0], new: ids[1], old_call: call.old ?? '', new_call: call.new ?? '' })
    const sides = JSON.parse(await fetchText('calls.json', query))
    node.append(
      both('Call', ...numbers.map((number, at) => (number ? link('a', pageOf(ids[at], { call: number }), `call ${number}`) : '-'))),
      both('Prompt', ...sides.map(side => side && textBlock(side.prompt))),
      both('Result', ...sides.map(side => side && textBlock(side.result))))
  }
  node.addEventListener('toggle', () => open().catch(error => node.append(element('p.banner.error', error.message))), { once: true })
  return node
}

function callsOfBoth(calls, ids) {
  const kinds = ['changed', 'added', 'removed'].filter(kind => calls[kind].length)
  const rest = kinds.flatMap(kind => calls[kind].map(call => [kind, call]))
  const counts = ['same', ...kinds].map(kind => `${whole(calls[kind].length ?? calls[kind])} ${kind}`).join(', ')
  const more = button('button.link', () => {
    more.before(...rest.splice(0, MOST_CHANGES).map(([kind, call]) => changedCall(kind, call, ids)))
    more.hidden = !rest.length
  }, 'Show more')
  const section = titled(['Calls ', element('span.note', counts)], more)
  more.onclick()
  return section
}

function scriptChanges(patch) {
  const kindOf = (line, index) => (index < 2 ? 'note' : { '+': 'plus', '-': 'minus', '@': 'note' }[line[0]] ?? 'same')
  return titled('Script', element('pre.block.code.lines', patch.split('\n').map((line, index) => element(`div.${kindOf(line, index)}`, line))))
}

function showComparison(data) {
  const { diff } = data, ids = [state().get('old'), state().get('new')]
  const value = (name, field) => both([name, element('div', diff[field] ? 'changed' : 'same')], textBlock(diff.old[field]), textBlock(diff.new[field]))
  byId('compare-view').replaceChildren(...[
    element('header.comparing',
      link('a', addressWith({ old: null, new: null }), '← All runs'),
      element('h2', diff.identical ? 'No difference, apart from usage and time' : 'These runs differ'),
      link('a', addressWith({ old: ids[1], new: ids[0] }), 'Swap sides')),
    figuresOfBoth(data, ids),
    phasesOfBoth(data.phases),
    diff.script && scriptChanges(diff.script),
    callsOfBoth(diff.calls, ids),
    diff.files.length > 0 && titled('Files edited differently', textBlock(diff.files.join('\n'))),
    titled('Args and result', value('Args', 'args'), value('Result', 'result')),
  ].filter(Boolean))
}

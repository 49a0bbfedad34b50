// The figures above the timeline, and the cards below it.

const MOST_ROWS = 100

function showFigures() {
  const { usage, analysis, calls } = run
  const elapsed = run.ended_at - run.started_at
  const tally = state => calls.filter(call => call.state === state).length
  const notable = ['reused', 'failed', 'cancelled', 'waiting', 'unfinished', 'running'].filter(tally)
  const retried = calls.filter(call => !call.reused_from && call.tries.length > 1).length
  const unspent = run.dry && !tokensOf(usage)
  const waited = analysis.barriers.reduce((sum, barrier) => sum + barrier.waited, 0)
  const figures = [
    ['Time', duration(elapsed), `up to ${count(mostAtOnce(), 'call')} at once`],
    ['Calls', whole(calls.length), [...notable.map(state => `${whole(tally(state))} ${state}`),
      ...(retried ? [`${whole(retried)} retried`] : [])].join(' · ') || 'none failed'],
    ['Tokens', unspent ? '–' : tokens(usage, compact),
      unspent ? 'dry run' : `${compact(usage.input_tokens)} in · ${compact(usage.output_tokens)} out`],
    ['Cost', unspent ? '–' : cost(usage),
      unspent ? 'dry run' : run.attempts > 1 ? `over ${run.attempts} attempts` : 'in one attempt'],
    ['Critical path', count(analysis.critical_path.length, 'call'),
      `ran ${duration(analysis.critical_running)} · queued ${duration(analysis.critical_queued)}`],
    ['Lost at barriers', duration(analysis.lost_at_barriers),
      waited ? `${percent(analysis.lost_at_barriers, elapsed)} of the time` : 'no result waited'],
  ]
  byId('figures').append(...figures.map(([name, value, note]) =>
    element('div', element('dt', name), element('dd.value', value), element('dd.note', note))))
}

function mostAtOnce() {
  const changes = run.calls.filter(call => call.started_at)
    .flatMap(call => [[call.started_at, 1], [call.ended_at ?? run.ended_at + 1, -1]])
    .sort((a, b) => a[0] - b[0] || a[1] - b[1])
  let running = 0, most = 0
  for (const [, change] of changes) most = Math.max(most, running += change)
  return most
}

/** The first column holds names, and the others numbers. */
function table(headers, rows) {
  const line = (tag, cells) => element('tr', cells.map((cell, i) => element(i ? `${tag}.number` : tag, cell)))
  const node = element('div.scrolls',
    element('table', element('thead', line('th', headers)),
      element('tbody', rows.slice(0, MOST_ROWS).map(cells => line('td', cells)))),
    rows.length > MOST_ROWS && element('p.empty', `and ${whole(rows.length - MOST_ROWS)} more`))
  node.tabIndex = 0
  return node
}

function showSpend(id, heading, groups) {
  if (!groups.length) {
    return byId(id).append(element('p.empty', run.dry ? 'A dry run spends nothing.' : 'No usage was recorded.'))
  }
  const weight = ({ spent }) => (run.usage.cost_usd ? spent.cost_usd ?? 0 : tokensOf(spent))
  const sorted = groups.toSorted((a, b) => weight(b) - weight(a))
  const reuse = groups.some(({ saved }) => tokensOf(saved))
  const rows = sorted.map(group => {
    const { name, spent, saved } = group
    const share = element('i.share')
    share.style.width = percent(1000 * weight(group), 1000 * weight(sorted[0]))
    const known = spent.complete || tokensOf(spent)
    const amounts = [spent.input_tokens, spent.cache_read_tokens, spent.output_tokens]
    return [[name ?? `no ${heading.toLowerCase()}`, share], ...amounts.map(each => (known ? whole(each) : '?')),
      cost(spent), ...(reuse ? [tokensOf(saved) ? cost(saved) : ''] : [])]
  })
  byId(id).append(table([heading, 'Input', 'Cached', 'Output', 'Cost', ...(reuse ? ['Reuse saved'] : [])], rows))
}

function showBarriers(open) {
  const barriers = run.analysis.barriers.toSorted((a, b) => b.critical - a.critical || b.held - a.held)
  const rows = barriers.map(barrier => {
    const call = run.calls[barrier.straggler - 1]
    const name = call ? button('button.link', () => open(call), call.label) : 'a timer or a child workflow'
    return [[name, barrier.critical && element('span.tag', 'critical')], whole(barrier.waiting.length),
      duration(barrier.waited), duration(barrier.held)]
  })
  byId('barriers').append(rows.length
    ? table(['Waiting for', 'Results', 'Waited in all', 'Held it alone'], rows)
    : element('p.empty', 'No result had to wait for another before more work began.'))
}

function showLogAndResult() {
  const lines = run.logs.map(([at, text]) => `${duration(at - run.started_at).padStart(7)}  ${text}`)
  byId('log').append(lines.length ? block(lines.join('\n')) : element('p.empty', 'The script logged nothing.'))
  byId('result').append(run.result === null ? element('p.empty', 'There is no result.') : block(asText(run.result)))
  if (run.args !== null) byId('result').append(element('h2', 'Args'), block(asText(run.args)))
}

// All that stands above and below the timeline.

const MOST_ROWS = 100
const MOST_LINKS = 8

const pill = (tone, text = tone) => element(`span.pill.${tone}`, text)
const nothing = text => element('p.empty', text)
const heading = (title, note) => element('h2', title, note && element('span.note', ` ${note}`))
const scope = () => run.attempts.length > 1 && 'over all attempts'

function showOverview() {
  document.title = `${run.name || run.id} · ${attempt.status}${attempt.dry ? ' (dry)' : ''} · flowtape`
  const parts = {
    masthead: masthead(),
    attempts: run.attempts.length > 1 && run.attempts.map(attemptLink),
    banners: banners(),
    figures: figures(),
    waste: waste(),
    'by-phase': spend('Phase', run.by_phase),
    'by-model': spend('Model', run.by_model),
    barriers: barriers(),
    findings: findings(),
    log: log(),
    result: [heading('Result'), attempt.result ? block(attempt.result) : nothing('There is no result.'),
      attempt.args && [heading('Args'), keyed('args', block(attempt.args))]],
    head: run.head,
  }
  for (const [id, children] of Object.entries(parts)) renew(byId(id), children)
  document.querySelector('main').hidden = false
}

function masthead() {
  const started = new Date(attempt.started_at / 1000).toLocaleString('en-US', { dateStyle: 'medium', timeStyle: 'short' })
  return [
    element('div',
      element('div.title', element('h1', brief(run.name || run.id)), having(pill(attempt.status), { id: 'status' }), attempt.dry && pill('dry')),
      attempt.description && element('p.description', own(attempt.description))),
    element('p.provenance', element('code', run.id), attempt.tags.map(([key, value]) => element('span.tag', brief(key, 30), '=', brief(value, 30))),
      attempt.answerers.length > 0 && element('span', attempt.answerers.join(', ')), attempt.number && element('time', started)),
  ]
}

function attemptLink({ number, status, dry, inherited, usage }) {
  const node = element('a.chip', element(`i.dot.${status}`), `Attempt ${number}`,
    element('span.note', dotted([status, dry ? 'dry' : cost(usage), inherited && 'before the fork'])))
  return having(node, { href: addressOf({ attempt: number, sort: chosen.sort }), ariaCurrent: number === attempt.number ? 'page' : null })
}

function banners() {
  const stale = !isServed && attempt.status === 'running'
    && { tone: 'running', title: 'Still running', text: 'when this page was written. `flowtape ui` follows a live run.' }
  return present([stale, run.banners, attempt.banners]).map(({ tone, title, text, message }) =>
    element(`div.banner.${tone}`, element('strong', title), ` ${text}`, message && element('pre', message)))
}

function figures() {
  const { usage, analysis, calls, dry } = attempt
  const tally = state => calls.filter(call => call.state === state).length
  const notable = ['running', 'queued', 'waiting', 'reused', 'failed', 'cancelled', 'unfinished'].filter(tally)
  const retried = calls.filter(call => call.tries.length > 1).length
  const paid = run.attempts.filter(each => !each.inherited).length
  const total = attempt.inherited ? 'paid before the fork' : paid > 1 ? `${cost(run.usage)} over ${paid} attempts` : 'in one attempt'
  const toWaste = run.waste.length > 0
    && element('dd.more', button('button.link', () => byId('waste').scrollIntoView({ block: 'center' }), 'Where to save'))
  return [
    ['Time', runTime(attempt.ended_at - attempt.started_at), `up to ${count(mostAtOnce(), 'call')} at once`],
    ['Calls', whole(calls.length), [...notable.map(state => `${whole(tally(state))} ${state}`),
      ...(retried ? [`${whole(retried)} retried`] : [])].join(' · ') || 'none failed'],
    ['Tokens', dry ? '–' : tokens(usage), dry ? 'dry run' : `${compact(usage.input_tokens)} in · ${compact(usage.output_tokens)} out`],
    ['Cost', dry ? '–' : cost(usage), dry && !tokensOf(run.usage) ? 'dry run' : total, toWaste],
    ['Critical path', count(analysis.critical_path.length, 'call'),
      `ran ${duration(analysis.critical_running)} · queued ${duration(analysis.critical_queued)}`],
    ['Lost at barriers', duration(analysis.lost_at_barriers),
      analysis.barriers.length ? `${percent(analysis.lost_at_barriers, attempt.span)} of the time` : 'no result waited'],
  ].map(([name, value, note, more]) => element('div', element('dt', name), element('dd.value', value), element('dd.note', note), more))
}

function mostAtOnce() {
  const changes = attempt.calls.filter(call => call.started_at)
    .flatMap(call => [[call.started_at, 1], [call.ended_at ?? attempt.ended_at + 1, -1]])
    .sort((a, b) => a[0] - b[0] || a[1] - b[1])
  let running = 0, most = 0
  for (const [, change] of changes) most = Math.max(most, running += change)
  return most
}

/** The first column holds names, and the others numbers. A header that ends in '.minor' is left out on a phone. */
function table(headers, items, cellsOf) {
  const kind = index => (index ? `.number${headers[index].endsWith('.minor') ? '.minor' : ''}` : '')
  const line = (tag, cells) => element('tr', cells.map((cell, index) => element(tag + kind(index), cell)))
  const node = element('div.scrolls',
    element('table', element('thead', line('th', headers.map(each => each.split('.')[0]))),
      element('tbody', items.slice(0, MOST_ROWS).map(item => line('td', cellsOf(item))))),
    items.length > MOST_ROWS && nothing(`and ${whole(items.length - MOST_ROWS)} more`))
  return having(node, { tabIndex: 0 })
}

function meter(part, total) {
  const node = element('i.share')
  node.style.width = percent(part, total)
  return node
}

/** `all` is in the order of `flowtape usage`. */
function spend(what, all) {
  const title = heading(`Spend by ${what.toLowerCase()}`, scope())
  const groups = all.filter(([, spent, saved]) => tokensOf(spent) || tokensOf(saved) || !spent.complete)
  if (!groups.length) return [title, nothing(attempt.dry ? 'A dry run spends nothing.' : 'No usage was recorded.')]
  const weight = spent => (run.usage.priced_usd ? spent.priced_usd : tokensOf(spent))
  const reuse = groups.some(([, , saved]) => tokensOf(saved))
  const headers = [what, 'Input', 'Cached.minor', 'Output.minor', 'Cost', ...(reuse ? ['Reuse saved.minor'] : [])]
  return [title, table(headers, groups, ([name, spent, saved]) => [
    [name === null ? `no ${what.toLowerCase()}` : brief(name), meter(weight(spent), weight(groups[0][1]))],
    ...[spent.input_tokens, spent.cache_read_tokens, spent.output_tokens].map(each => (spent.complete || tokensOf(spent) ? whole(each) : '?')),
    cost(spent), ...(reuse ? [tokensOf(saved) ? cost(saved) : ''] : [])])]
}

function barriers() {
  const sorted = attempt.analysis.barriers.toSorted((a, b) => b.critical - a.critical || b.held - a.held)
  const link = call => callLink({ attempt: attempt.number, call }, brief(attempt.calls[call - 1].label))
  const others = calls => (calls.length > 2 ? ` and ${whole(calls.length)} more` : calls.map(call => [', ', link(call)]))
  const cellsOf = ({ straggler, stragglers, critical, waiting, waited, held }) => [
    [straggler ? link(straggler) : 'a timer or a child workflow', others(stragglers.filter(call => call !== straggler)),
      critical && element('span.tag', 'critical')],
    whole(waiting.length), duration(waited), duration(held)]
  return [heading('Barriers'), sorted.length
    ? table(['Waiting for', 'Results', 'Waited in all.minor', 'Held for'], sorted, cellsOf)
    : nothing('No result had to wait for another before more work began.')]
}

function callLinks(refs) {
  const more = refs.length > MOST_LINKS && element('span.note', `and ${whole(refs.length - MOST_LINKS)} more`)
  return refs.length > 0 && element('span.links', refs.slice(0, MOST_LINKS).map(refLink), more)
}

function waste() {
  const items = run.waste.map(({ code, cost_usd: amount, tokens: many, message, calls }) =>
    element('li', element('strong.number', amount === null ? `${compact(many)} tokens` : dollars(amount), meter(amount, run.usage.priced_usd)),
      element('p', element('code', code), ' ', message, callLinks(calls))))
  return items.length > 0 && [heading('Where to save', scope()), element('ul.findings', items)]
}

function findings() {
  const items = run.findings.map(({ severity, code, message, attempt: number, calls }) =>
    element('li', pill(severity),
      element('p', element('code', code), ' ', sentence(message), number && callLinks(calls.map(call => ({ attempt: number, call }))))))
  return [heading('Audit', scope()), items.length ? having(element('ul.findings.scrolls', items), { tabIndex: 0 }) : nothing('The audit found nothing.')]
}

function log() {
  const text = attempt.logs.map(([at, line]) => `${duration(at - attempt.started_at).padStart(7)}  ${line}`).join('\n')
  // Each line less its time.
  const layOut = part => apart(part, /(?<=^ *[\d.hms]+  )(.+)/m)
  return [heading('Log'), text ? block({ text, json: true }, layOut) : nothing('The script logged nothing.')]
}

// What the listed runs spent: in all, by day and by workflow. The rows are those of `flowtape usage`.

const DAY = 86_400_000
const FEWEST_DAYS = 14, MOST_DAYS = 180, MOST_WORKFLOWS = 5

/** Where a price is missing, the part that has one is a lower bound. */
const atLeast = usage => (usage.priced || !usage.priced_usd ? cost(usage) : `≥${dollars(usage.priced_usd)}`)

function sized(node, side, part, most) {
  node.style[side] = `${most ? (100 * part) / most : 0}%`
  return node
}

function showSums({ total: { spent, saved, runs }, count: listed, unpriced, dry, damaged }) {
  const figure = (name, value, note) => element('div', element('dt', name), element('dd.value', value), element('dd.note', note))
  const review = button('button.link', () => go({ status: 'damaged' }), `${whole(damaged)} damaged`)
  const about = damaged ? [review, ', missing from these sums'] : dry ? `of which ${whole(dry)} dry` : isNarrowed() ? 'that fit the filters' : 'in the store'
  renew(byId('sums'),
    figure('Runs', whole(listed), about),
    figure('Cost', atLeast(spent), unpriced.length ? ['no price for ', brief(unpriced.join(', '))] : `in ${count(runs, 'run')}`),
    figure('Tokens', tokens(spent, compact), `${percent(spent.cache_read_tokens, spent.input_tokens)} of input cached`),
    figure('Saved by reuse', atLeast(saved), `${tokens(saved, compact)} tokens`))
}

function showDays(rows) {
  const byDay = new Map(rows.map(row => [row.day, row]))
  const times = rows.map(row => Date.parse(row.day)), last = times.at(-1)
  const length = Math.min(MOST_DAYS, Math.max(FEWEST_DAYS, (last - times[0]) / DAY + 1))
  const earlier = times.filter(time => time <= last - length * DAY).length
  byId('days-note').textContent = earlier ? `UTC, less ${count(earlier, 'earlier day')}` : 'UTC'
  if (!rows.length) return renew(byId('days'), element('p.empty', 'Nothing was spent.'))

  const days = Array.from({ length }, (_, index) => new Date(last - (length - 1 - index) * DAY).toISOString().slice(0, 10))
  const most = Math.max(...days.map(day => byDay.get(day)?.spent.priced_usd ?? 0))
  const column = ({ day, spent, runs }) => having(
    element('li', sized(element(spent.priced ? 'i' : 'i.partly'), 'height', spent.priced_usd, most)),
    { ariaLabel: `${day}: ${atLeast(spent)}, ${tokens(spent, compact)} tokens, ${count(runs, 'run')}` })
  renew(byId('days'),
    element('div.scale', most > 0 && [dollars(most), dollars(most / 2), '$0'].map(text => element('span', text))),
    element('ol.columns', days.map(day => (byDay.has(day) ? column(byDay.get(day)) : element('li')))),
    element('div.dates', [days[0], days.at(-1)].map(day => element('span', day))))
}

function showWorkflows(rows) {
  const item = ({ workflow, spent }) => keyed(workflow, element('li',
    button('button.link', () => go({ name: workflow }), brief(workflow, 32)),
    element('span.number', atLeast(spent)),
    sized(element('i.part'), 'width', spent.priced_usd, rows[0].spent.priced_usd)))
  // One more takes no more room than saying so.
  const others = rows.length > MOST_WORKFLOWS + 1 ? rows.length - MOST_WORKFLOWS : 0
  renew(byId('workflows'), rows.slice(0, rows.length - others).map(item),
    others > 0 && element('li.note', `and ${whole(others)} more`),
    !rows.length && element('li.empty', 'Nothing was spent.'))
}

byId('days').onpointerover = ({ target }) => (byId('day').value = target.closest('li')?.ariaLabel ?? '')
byId('days').onmouseleave = () => (byId('day').value = '')

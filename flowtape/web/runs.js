// The table of runs, and picking two of them.

const PAGE = 100
// A column's title, its class, and the field that the server sorts it by.
const COLUMNS = [
  ['Workflow', 'workflow', 'name'], ['Status', 'status'], ['Started', 'started', 'started_at'],
  ['Time', 'time.number', 'seconds'], ['Calls', 'calls.number', 'calls'], ['Tokens', 'tokens.number', 'tokens'],
  ['Cost', 'cost.number', 'cost'], ['Backend', 'backend'], ['Project', 'owner'],
]
let picked = []

function heading([title, kind, field]) {
  const sort = state().get('sort'), isSorted = sort?.replace('-', '') === field && field
  const first = field === 'name' ? field : `-${field}`, second = field === 'name' ? `-${field}` : field
  const next = sort === first ? second : sort === second ? null : first
  const node = element(`th.${kind}`, field ? button('button', () => go({ sort: next }), title) : title)
  if (isSorted) node.ariaSort = sort.startsWith('-') ? 'descending' : 'ascending'
  return node
}

function pickBox(run) {
  const box = having(element('input'), { type: 'checkbox', value: run.id, ariaLabel: `Compare ${run.id}` })
  box.onclick = ({ target }) => {
    picked = [...picked.filter(each => each.id !== run.id), ...(target.checked ? [run] : [])].slice(-2)
    showPicked()
  }
  return element('label', box)
}

function runRow(run) {
  const id = element('code.note', run.id)
  const row = (box, cells) => element('tr', element('td.pick', box), COLUMNS.map(([, kind], index) => element(`td.${kind}`, cells[index])))
  if (run.status === 'damaged') return row(null, [[id, having(element('div.note', run.error), { title: run.error })], statusPill(run.status)])
  const tags = run.tags.map(tag => button('button.tag', () => chooseTag(tag), brief(tag, 40)))
  const marks = run.marks.map(mark => element('span.tag', mark))
  const cells = [
    [link('a.run', pageOf(run.id), brief(run.name || run.id)), element('div.about', id, marks, tags)],
    having(statusPill(run.status), { title: run.error ?? '' }),
    moment(run.started_at),
    runTime(run.seconds * SECOND),
    [whole(run.calls), run.failed > 0 && element('div.lost', `${whole(run.failed)} failed`)],
    run.usage ? tokens(run.usage) : '-',
    run.usage ? cost(run.usage) : '-',
    [element('div', own(run.backends.join(', '))), element('div.note', own(run.model ?? ''))],
    [element('div', having(own(folderName(run.project ?? '')), { title: run.project ?? '' })), element('div.note', own(run.user ?? ''))],
  ]
  return row(pickBox(run), cells)
}

function showPicked() {
  for (const box of document.querySelectorAll('#runs input')) box.checked = picked.some(run => run.id === box.value)
  const [old, latest] = picked.toSorted((one, other) => one.started_at - other.started_at)
  byId('picked').hidden = !old
  byId('picked').replaceChildren(
    latest ? link('a.action', addressWith({ old: old.id, new: latest.id }), 'Compare these two') : element('span', 'Pick a second run to compare'),
    button('button.link', () => ((picked = []), showPicked()), 'Cancel'))
}

function showList(list) {
  showSums(list)
  showDays(list.days)
  showWorkflows(list.workflows)
  renew(byId('runs').tHead, element('tr', element('td.pick'), COLUMNS.map(heading)))
  renew(byId('runs').tBodies[0], list.runs.map(run => keyed(run.id, runRow(run))))
  byId('runs').hidden = !list.count
  const shown = list.runs.length
  const more = () => go({ limit: +(state().get('limit') ?? PAGE) + 2 * PAGE }, { replace: true })
  renew(byId('more'), !list.count
    ? (isNarrowed() ? 'No run fits.' : ['No runs yet. Start one with ', element('code', 'flowtape run SCRIPT'), ', and it appears here.'])
    : shown < list.count && [`${whole(shown)} of ${count(list.count, 'run')}. `, button('button.link', more, 'Show more')])
  showPicked()
}

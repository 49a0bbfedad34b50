// Shows the view that the address asks for, and keeps the list up to date.

const POLL_MS = 2000
let latestRequest = 0, pollTimer, shownList

async function refresh({ polling = false } = {}) {
  const query = state(), request = ++latestRequest
  const view = query.has('old') ? 'compare' : query.has('text') ? 'search' : 'list'
  clearTimeout(pollTimer)
  if (!polling) {
    for (const id of ['name', 'text']) if (byId(id).value.trim() !== (query.get(id) ?? '').trim()) byId(id).value = query.get(id) ?? ''
    document.body.ariaBusy = true
  }
  let problem = ''
  try {
    const names = { list: ['runs.json'], search: ['runs.json', 'search.json'], compare: ['diff.json'] }[view]
    const [first, second] = await Promise.all(names.map(name => fetchText(name, query)))
    if (request !== latestRequest) return
    if (view === 'compare') showComparison(JSON.parse(first))
    else if (!polling || first !== shownList) {
      const list = JSON.parse((shownList = first))
      byId('store').textContent = list.store
      showFilters(list)
      view === 'list' ? showList(list) : showMatches(JSON.parse(second))
    }
  } catch (error) {
    if (request !== latestRequest) return
    problem = error.message
  }
  document.body.ariaBusy = false
  having(byId('problem'), { textContent: problem, hidden: !problem })
  // What an earlier address showed would pass for the answer to this one.
  if (!polling || !problem) for (const node of document.querySelectorAll('.view')) node.hidden = Boolean(problem) || node.id !== `${view}-view`
  byId('narrowing').hidden = view === 'compare'
  document.title = `${{ list: 'Runs', search: 'Search', compare: 'Two runs' }[view]} · flowtape`
  if (view === 'list') pollTimer = setTimeout(poll, POLL_MS)
}

function poll() {
  if (document.hidden) pollTimer = setTimeout(poll, POLL_MS)
  else refresh({ polling: true })
}

addEventListener('hashchange', () => (scrollTo(0, 0), refresh()))
addEventListener('keydown', event => {
  if (event.key === '/' && !event.target.matches('input:not([type=checkbox]), select')) event.preventDefault(), byId('text').select(), byId('text').focus()
})
byId('switch').onclick = () => {
  const { style } = document.documentElement
  const isDark = style.colorScheme ? style.colorScheme === 'dark' : matchMedia('(prefers-color-scheme: dark)').matches
  style.colorScheme = isDark ? 'light' : 'dark'
}
refresh()

// Keeps the page in step with its address, and with a run that is still going.

// Milliseconds between two looks at a served run. One that has ended may yet be resumed.
const WHILE_LIVE = 1000, AFTERWARDS = 4000

const panel = byId('detail'), search = byId('search')
const timeline = new Timeline({
  onOpen: call => choose({ attempt: attempt.number, call }, { step: true }),
  onMove: call => panel.hidden || choose({ call }),
})
const actions = {
  close: () => (choose({ call: null }, { step: true }), timeline.focus()),
  widen: () => panel.classList.toggle('wide'),
}

// The choices that the page now shows, the calls that its search found, and the open call's detail.
let shown = {}, found = null, detail = null

async function showChoices({ newer }) {
  const wanted = chosen, before = shown
  // An address that gains the number of the attempt on show names nothing new.
  const isOther = !run || (wanted.attempt !== before.attempt && wanted.attempt !== attempt.number)
  if (isOther || newer) {
    const data = await source.data(wanted.attempt, isOther ? null : run.version)
    newer = !isOther && Boolean(data)
    if (data) take(data)
  }
  const changed = (...names) => isOther || names.some(name => wanted[name] !== before[name])
  if (newer || changed('q')) found = wanted.q.trim() && attempt.number ? new Set(await source.matches(attempt.number, wanted.q)) : null
  shown = wanted
  if (newer || changed('sort')) showOverview()
  if (newer || changed('q', 'only', 'sort')) showCalls({ newer: !changed('q', 'only', 'sort') })
  if (newer || changed('call') || (shown.call && !detail)) await showCall({ newer: !changed('call') })
}

function showCalls({ newer }) {
  const only = shown.only.split(',').filter(Boolean), states = only.filter(name => name !== 'critical')
  const calls = attempt.calls.filter(({ call, state }) => (!states.length || states.includes(state))
    && (!only.includes('critical') || attempt.critical.has(call)) && (!found || found.has(call)))
  timeline.show(calls, shown.sort, { newer })

  const chip = (name, title, number) => {
    const flip = () => choose({ only: (only.includes(name) ? only.filter(each => each !== name) : [...only, name]).join() })
    const node = button('button.chip', flip, element(`i.dot.${name}`), title, element('span.note', whole(number)))
    return keyed(name, having(node, { ariaPressed: only.includes(name) }))
  }
  const byState = Map.groupBy(attempt.calls, call => call.state), all = count(attempt.calls.length, 'call')
  renew(byId('filters'),
    run.states.filter(state => byState.has(state) || only.includes(state)).map(state => chip(state, state, byState.get(state)?.length ?? 0)),
    chip('critical', 'critical path', attempt.critical.size))
  renew(byId('matches'), calls.length === attempt.calls.length ? all : `${whole(calls.length)} of ${all}`)
  byId('nothing').hidden = calls.length > 0
  for (const column of document.querySelectorAll('[data-sort]')) column.ariaPressed = column.dataset.sort === shown.sort
}

async function showCall({ newer }) {
  const call = attempt.calls[shown.call - 1]
  panel.hidden = !call
  if (!call) {
    detail = null
    if (shown.call) throw Error(`There is no call ${shown.call}: this attempt has ${count(attempt.calls.length, 'call')}.`)
    return
  }
  if (!newer) {
    detail = null
    panel.replaceChildren(...describeCall(call, null, actions))
    revealCall()
  }
  // What has ended does not change, and a long transcript is slow to fetch.
  if (detail?.version !== run.version || call.state === 'running') {
    const [own, origin] = await Promise.all([{ attempt: attempt.number, call: call.call }, call.origin].map(ref => ref && source.call(ref)))
    detail = { work: origin?.work, ...own, version: run.version }
  }
  renew(panel, describeCall(call, detail, actions))
}

function revealCall() {
  timeline.choose(shown.call)
  const { top, bottom } = panel.getBoundingClientRect()
  if (top < 0 || top > innerHeight - 200) panel.closest('.explorer').scrollIntoView({ block: bottom < innerHeight ? 'start' : 'nearest' })
}

// One update runs at a time, and each reads the address afresh, so a slow answer cannot undo a later choice.
let updating = Promise.resolve()

function show({ newer = false } = {}) {
  const tell = error => having(byId('trouble'), { hidden: !error, textContent: error?.message ?? '' })
  return (updating = updating.then(() => showChoices({ newer })).then(tell, tell))
}

async function follow() {
  const began = performance.now()
  if (!document.hidden) await show({ newer: true })
  // A large run is looked at less often, so that the server and the page stay free most of the time.
  setTimeout(follow, Math.max(run?.status === 'running' ? WHILE_LIVE : AFTERWARDS, 4 * (performance.now() - began)))
}

addEventListener('hashchange', followAddress)
search.addEventListener('input', () => choose({ q: search.value }))
search.addEventListener('keydown', event => {
  if (event.key === 'Enter' || event.key === 'ArrowDown') event.preventDefault(), timeline.focus()
})
byId('columns').addEventListener('click', ({ target: { dataset: { sort } } }) => {
  if (sort !== undefined) choose({ sort: sort === shown.sort ? '' : sort })
})
document.addEventListener('keydown', event => {
  if (event.target === search) return
  if (event.key === '/') event.preventDefault(), search.select(), search.focus()
  if (event.key === 'Escape' && !panel.hidden) actions.close()
})
byId('theme').addEventListener('click', () => {
  const { style } = document.documentElement
  const isDark = style.colorScheme ? style.colorScheme === 'dark' : matchMedia('(prefers-color-scheme: dark)').matches
  style.colorScheme = isDark ? 'light' : 'dark'
})

await followAddress()
// An address that names an attempt which is not there still leads to the run, with the reason on top.
if (!run && chosen.attempt) {
  const { textContent } = byId('trouble')
  await choose({ attempt: null, call: null })
  having(byId('trouble'), { hidden: false, textContent })
}
if (isServed) setTimeout(follow, WHILE_LIVE)

// The address after # holds all that the page shows, so a reload, Back and a link all keep it.

const FILTERS = ['name', 'since', 'backend', 'project', 'user', 'tag', 'status']

// The printed URL has the token as a query. All other addresses are relative to it as a folder.
const token = new URLSearchParams(location.search).get('token')
if (token) history.replaceState(null, '', `/${token}/${location.hash}`)

const state = () => new URLSearchParams(location.hash.slice(1))

/** Each change is a value, a list of them, or nothing to take the field out. */
function addressWith(changes) {
  const next = state()
  for (const [name, values] of Object.entries(changes)) {
    next.delete(name)
    for (const value of [values].flat()) if (value) next.append(name, value)
  }
  return `#${next}`
}

function go(changes, { replace = false } = {}) {
  history[replace ? 'replaceState' : 'pushState'](null, '', addressWith(changes))
  refresh()
}

function toggle(name, value) {
  const values = state().getAll(name)
  go({ [name]: values.includes(value) ? values.filter(each => each !== value) : [...values, value] })
}

const link = (name, href, ...children) => having(element(name, ...children), { href })
const pageOf = (id, place) => `runs/${encodeURIComponent(id)}/${place ? `#${new URLSearchParams(place)}` : ''}`
const statusPill = status => element(`span.pill.${status}`, status)
// Sweden writes dates as `flowtape ls` does.
const localTime = new Intl.DateTimeFormat('sv-SE', { dateStyle: 'short', timeStyle: 'short' }).format
const moment = at => (at ? localTime(at / 1000) : '')

async function fetchText(name, query) {
  const response = await fetch(`${name}?${query}`).catch(() => {
    throw new Error('The server does not answer. Start `flowtape ui` again, and open its new address.')
  })
  const text = await response.text()
  if (!response.ok) throw new Error(text)
  return text
}

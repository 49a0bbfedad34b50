// All that the reader has chosen is in the address's fragment, so a link, a reload and Back keep it:
// #attempt=2&call=7&q=words&only=failed,critical&sort=cost

function readAddress() {
  const fields = new URLSearchParams(location.hash.slice(1))
  const number = name => (/^[1-9]\d{0,8}$/.test(fields.get(name)) ? Number(fields.get(name)) : null)
  return { attempt: number('attempt'), call: number('call'), q: fields.get('q') ?? '', only: fields.get('only') ?? '', sort: fields.get('sort') ?? '' }
}

const addressOf = fields => `#${new URLSearchParams(Object.entries(fields).filter(([, value]) => value))}`

// A browser ignores a page that changes its address too often, as a key that is held down would.
const BETWEEN_WRITES = 400
let chosen = readAddress(), writing, writtenAt = -Infinity

function writeAddress() {
  clearTimeout(writing)
  writing = null
  writtenAt = performance.now()
  history.replaceState(null, '', addressOf(chosen))
}

/** Back undoes a choice that is a `step`. Typing and arrow keys would make too many. */
function choose(changes, { step = false } = {}) {
  if (step && writing) writeAddress()
  chosen = { ...chosen, ...changes }
  // A link may be followed during the wait, and its event come only afterwards.
  const wait = writtenAt + BETWEEN_WRITES - performance.now()
  if (step && addressOf(chosen) !== location.hash) history.pushState(null, '', addressOf(chosen))
  else if (wait > 0) writing ??= setTimeout(from => location.hash === from && writeAddress(), wait, location.hash)
  else writeAddress()
  return show()
}

function followAddress() {
  clearTimeout(writing)
  writing = null
  chosen = readAddress()
  byId('search').value = chosen.q
  return show()
}

/** It drops the search and the filters, which may hide the call. */
function callLink({ attempt: number, call }, ...children) {
  const href = addressOf({ attempt: number, call, sort: chosen.sort })
  // Following a link to the present address changes nothing, so no event would bring the call into sight.
  return having(element('a', ...children), { href, onclick: () => void (href === location.hash && revealCall()) })
}

const refLink = ref => callLink(ref, `call ${ref.call}${ref.attempt === attempt.number ? '' : ` of attempt ${ref.attempt}`}`)

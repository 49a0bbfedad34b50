// All that the reader has chosen is in the address's fragment, so a link, a reload and Back keep it:
// #attempt=2&call=7&q=words&only=failed,critical&sort=cost

function chosen() {
  const fields = new URLSearchParams(location.hash.slice(1))
  const number = name => (/^[1-9]\d{0,8}$/.test(fields.get(name)) ? Number(fields.get(name)) : null)
  return { attempt: number('attempt'), call: number('call'), q: fields.get('q') ?? '', only: fields.get('only') ?? '', sort: fields.get('sort') ?? '' }
}

const addressOf = fields => `#${new URLSearchParams(Object.entries(fields).filter(([, value]) => value))}`

/** Back undoes a choice that is a `step`. Typing and arrow keys would make too many. */
function choose(changes, { step = false } = {}) {
  const address = addressOf({ ...chosen(), ...changes })
  if (step && address !== location.hash) history.pushState(null, '', address)
  else history.replaceState(null, '', address)
  return show()
}

/** It drops the search and the filters, which may hide the call. */
function callLink({ attempt: number, call }, ...children) {
  const href = addressOf({ attempt: number, call, sort: chosen().sort })
  // Following a link to the present address changes nothing, so no event would bring the call into sight.
  return having(element('a', ...children), { href, onclick: () => void (href === location.hash && revealCall()) })
}

const refLink = ref => callLink(ref, `call ${ref.call}${ref.attempt === attempt.number ? '' : ` of attempt ${ref.attempt}`}`)

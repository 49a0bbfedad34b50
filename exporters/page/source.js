// Where the data comes from: the page itself, or the server that gave it. Both answer alike.

class Embedded {
  #parsed = new Map()
  #searched = new Map()

  #part(name) {
    if (!this.#parsed.has(name)) this.#parsed.set(name, JSON.parse(byId(name).textContent))
    return this.#parsed.get(name)
  }

  #call({ attempt, call }) {
    return this.#part(`details-${attempt}`)[call - 1]
  }

  async data(number) {
    const run = this.#part('run')
    if (number > run.attempts.length) throw Error(`There is no attempt ${number}: this page has ${count(run.attempts.length, 'attempt')}.`)
    return { run, attempt: run.opens_at && this.#part(`attempt-${number ?? run.opens_at}`) }
  }

  async call(ref) {
    return this.#call(ref)
  }

  /** The server looks in the same places, in detail.py. */
  async matches(number, text) {
    const words = text.toLowerCase().split(/\s+/).filter(Boolean), { calls } = this.#part(`attempt-${number}`)
    if (!this.#searched.has(number)) this.#searched.set(number, calls.map(call => this.#textOf(number, call)))
    return this.#searched.get(number).flatMap((each, index) => (words.every(word => each.includes(word)) ? index + 1 : []))
  }

  #textOf(attempt, { call, label, phase, origin }) {
    const detail = this.#call({ attempt, call }), { prompt, result, tries } = detail.work ?? this.#call(origin).work
    const ofTry = ({ error, tools, turns }) =>
      [error?.message, tools.map(([name, summary]) => `${name} ${summary ?? ''}`), turns?.map(({ name, parts }) => [name, parts.map(([, value]) => value.text)])]
    return present([`#${call}`, label, phase, prompt.text, detail.models_used, result?.text, detail.error?.message,
      detail.files?.changed.map(file => file.path), tries.map(ofTry)]).join('\n').toLowerCase()
  }
}

class Served {
  async #get(name, query) {
    const given = Object.entries(query).filter(([, value]) => value != null)
    const response = await fetch(`${name}?${new URLSearchParams(given)}`, { cache: 'no-store' }).catch(() => {
      throw Error('The server does not answer. Start `flowtape ui` again, and open the address that it prints.')
    })
    if (!response.ok) throw Error((await response.text()) || `The server answered with status ${response.status}.`)
    return response.json()
  }

  /** Gives null if the run is still at the version `since`. */
  data(attempt, since) {
    return this.#get('data', { attempt, since })
  }

  call(ref) {
    return this.#get('call', ref)
  }

  matches(attempt, text) {
    return this.#get('matches', { attempt, text })
  }
}

const isServed = !byId('run')
const source = isServed ? new Served() : new Embedded()

// What is shown. `attempt` is an empty one if the run has none.
let run, attempt

const NO_ATTEMPT = {
  number: null, answerers: [], tags: [], started_at: 0, ended_at: 0, banners: [], calls: [], logs: [],
  analysis: { critical_path: [], critical_running: 0, critical_queued: 0, barriers: [], lost_at_barriers: 0 },
}

function take(data) {
  run = data.run
  const given = data.attempt ?? NO_ATTEMPT, { critical_path: path, barriers } = given.analysis
  attempt = {
    status: run.status,
    usage: NO_USAGE,
    ...run.attempts[given.number - 1],
    ...given,
    calls: given.calls.map(call => ({ phase: null, tries: [], usage: NO_USAGE, ...call })),
    span: Math.max(1, given.ended_at - given.started_at),
    tellingEnds: tellingEnds(given.calls.flatMap(call => [call.label, call.phase ?? ''])),
    critical: new Set(path),
    barrierOf: new Map(barriers.flatMap(each => each.waiting.map(call => [call, each]))),
  }
}

const endOf = call => call.ended_at ?? attempt.ended_at
const timeOf = call => (call.started_at ? endOf(call) - call.started_at : 0)

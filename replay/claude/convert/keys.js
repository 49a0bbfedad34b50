// Claude Code's cache keys, as a plug-in for the dialect. It puts each call's key in `client_key`.
//
// A key extends a chain. Each slot of a parallel() or pipeline() has its own, which follows its
// code through await, then and timers. Without `branching` there is one chain, which FlatChain
// keeps: all that it needs from here is each call's options as they are hashed, by each generation
// of clients on a line of its own.
(branching => sha256 => {
  'use strict'
  const { stringify } = JSON
  const { isArray } = Array
  // The newest first: each older generation of clients leaves out one more of the first three.
  const KEYED = ['bashCommandClamp', 'disallowedTools', 'effort', 'agentType', 'isolation', 'model', 'schema']
  const hash = (...parts) => sha256(stringify(parts.join('\0').toWellFormed()))

  let chain = { at: '', restore: null }
  // The options of the agent() in progress, before the dialect drops their nulls.
  let asked
  // A result that replaced another salts its chain: a live one as it arrives, a cached one at once.
  let cachedSalts
  const issuedBy = { call: new Map(), timer: new Map(), child: new Map() }

  const sortKeys = (_, value) =>
    Object(value) !== value || isArray(value)
      ? value
      : Object.fromEntries(Object.keys(value).sort().map(key => [key, value[key]]))

  function canonical(options, age = 0) {
    if (typeof options !== 'object' || options === null) return '{}'
    const keyed = Object.fromEntries(KEYED.slice(age).map(name => [name, options[name]]))
    for (const name of ['bashCommandClamp', 'disallowedTools']) {
      if (isArray(keyed[name])) keyed[name] = keyed[name].toSorted()
    }
    return stringify(keyed, sortKeys)
  }

  function within(slot, work, ...given) {
    const outer = chain
    chain = slot
    try {
      return work(...given)
    } finally {
      chain = outer
    }
  }

  // QuickJS has no async context. But `await` and `then` both read a promise's constructor just
  // before they attach a continuation, which is the moment to put a reaction in front of it.
  const { then } = Promise.prototype
  const RealPromise = Promise
  let attaching = false
  function attach(promise, fulfilled, rejected) {
    attaching = true
    then.call(promise, fulfilled, rejected)
    attaching = false
  }

  // One for each chain, since a large fan-out has several reactions waiting for every call.
  const restorer = mine => () => void (chain = mine)

  function constructor() {
    if (!attaching && this !== RealPromise.prototype) {
      const restore = (chain.restore ??= restorer(chain))
      attach(this, restore, restore)
    }
    return RealPromise
  }

  if (branching) {
    Object.defineProperty(Promise.prototype, 'constructor', { get: constructor, set() {} })
    // Only a promise has that constructor, so every operand of `await` passes through here.
    const value = operand => (operand instanceof RealPromise ? operand : RealPromise.resolve(operand))
    Object.defineProperty(globalThis, '$awaited', { value })
  }

  // `start` is given the slots and calls the dialect. An empty or refused fan-out never joins.
  function fork(kind, items, start) {
    const parent = chain
    const slots = Array.from(items, (_, index) => ({ at: hash(parent.at, kind, `slot:${index}`), restore: null }))
    parent.at = hash(parent.at, kind, 'fork')
    const settled = start(slots)
    const join = () => (parent.at = hash(parent.at, kind, 'join', slots.map(slot => slot.at).join('\0')))
    if (slots.length) attach(settled, join, () => {})
    return settled
  }

  const wrap = (work, slotOf) =>
    typeof work === 'function' ? (...given) => within(slotOf(given), work, ...given) : work

  const branches = ({ parallel, pipeline }) => ({
    parallel: thunks =>
      fork('parallel', isArray(thunks) ? thunks : [], slots =>
        parallel(isArray(thunks) ? thunks.map((thunk, index) => wrap(thunk, () => slots[index])) : thunks)),
    pipeline: (items, ...stages) =>
      fork('pipeline', isArray(items) ? items : [], slots =>
        pipeline(items, ...stages.map(stage => wrap(stage, ([, , index]) => slots[index])))),
  })

  return {
    globals: dialect => ({
      ...dialect,
      ...(branching && branches(dialect)),
      agent(prompt, options) {
        asked = options
        return dialect.agent(prompt, options)
      },
    }),

    issued(command) {
      const { event } = command
      if (event === 'call' && !branching) {
        command.client_key = [0, 1, 2, 3].map(age => canonical(asked, age)).join('\n')
      } else if (event === 'call') {
        const key = `v2:${hash(chain.at, command.prompt, canonical(asked))}`
        command.client_key = key
        chain.at = key in cachedSalts ? hash(key, 'replaced', cachedSalts[key]) : key
      }
      if (Object.hasOwn(issuedBy, event)) issuedBy[event].set(command[event], [chain, command.client_key])
    },

    fed({ input, call, timer, child, note }) {
      if (input === 'start') return void (cachedSalts = note ?? {})
      const [owner, key] = issuedBy.call.get(call) ?? issuedBy.timer.get(timer) ?? issuedBy.child.get(child) ?? []
      if (owner) chain = owner
      if (note && owner && owner.at === key) owner.at = hash(key, 'replaced', note)
    },
  }
})

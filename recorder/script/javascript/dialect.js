// agent(), parallel(), pipeline() and the rest, as a state machine: `feed` takes one input of the
// step protocol, and `drain` hands `send` the commands that the script has issued since the last time.
// A plug-in may wrap each script's `globals`, and sees each command `issued` and each input `fed`.
((values, errors, maxCommands, maxLogged, send, sendCall, plugin) => {
  'use strict'
  const { copy, toJson, toText, isPrimitive } = values
  const { messageOf, failureOf, caller, hostError } = errors
  const { parse } = JSON
  const { isArray } = Array

  // Commands wait here, but not so many that the size of a step could exhaust the script's memory.
  const OUTBOX_CHARACTERS = 1 << 15
  const LONG_PROMPT = 1 << 13
  let outbox = []
  let unsent = 0
  let after = 0
  let ending = null
  let started = false
  // An attempt in journal format 1 replays as it ran: its children saw the main script's globals,
  // its logs had no total limit, and some errors had other words and places.
  let isFormat1 = false
  let logged = 0
  const issued = { call: 0, timer: 0, clear: 0, child: 0, log: 0, phase: 0 }
  // Call n waits at n - 1. A Map would take a fifth of a fan-out's time.
  const calls = []
  let callsWaiting = 0
  const timers = new Map()
  const children = new Map()
  const schemaIds = new Map()
  const timesRun = new Map()
  // As in Claude Code, each fan-out starts in a turn of its own, once no promise job is left.
  let turns = []
  let turnsTaken = 0
  const tokens = { total: null, spent: 0 }

  function post(json) {
    outbox.push(json)
    unsent += json.length
  }

  function drain() {
    if (unsent) send(outbox.join(','))
    outbox = []
    unsent = 0
    return ending === 'throw'
  }

  function issue(command) {
    if (ending) return
    if (issued[command.event] >= maxCommands) exceed(`issued more than ${maxCommands} ${command.event}s`)
    if (unsent > OUTBOX_CHARACTERS) drain()
    command.after = after
    plugin?.issued(command)
    if (command.prompt?.length > LONG_PROMPT && sentApart(command)) return void issued.call++
    const json = toJson(command)
    if (command.event === 'log' || command.event === 'phase') logged += json.length
    if (logged > maxLogged && !isFormat1) exceed(`logged more than ${maxLogged} characters`)
    post(json)
    issued[command.event]++
  }

  // The host writes JSON several times as fast. A lone surrogate cannot cross to it at all, and
  // it refuses a prompt that did not reach it whole.
  function sentApart({ prompt, ...rest }) {
    drain()
    return prompt.isWellFormed() && sendCall(toJson(rest), prompt, prompt.length)
  }

  function exceed(limit) {
    const error = new RangeError(`The script ${limit}`)
    fail(failureOf(error, 'limit'))
    throw error
  }

  function end(command) {
    if (ending) return
    post(toJson({ ...command, after }))
    ending = command.event
  }

  const fail = error => end({ event: 'throw', error })
  const STALLED = {
    kind: 'stalled',
    message: 'The script awaits a promise that nothing can settle: no call or timer is left',
  }

  function finish(value) {
    if (typeof value === 'function') throw new TypeError('A workflow cannot return a function')
    try {
      end({ event: 'return', value: copy(value) })
    } catch (error) {
      throw new TypeError(`The workflow's result is not JSON: ${messageOf(error)}`)
    }
  }

  function schemaId(schema) {
    const text = toJson(copy(schema) ?? null)
    if (!schemaIds.has(text)) {
      schemaIds.set(text, String(schemaIds.size + 1))
      if (!ending) post(`{"event":"schema","id":"${schemaIds.size}","schema":${text}}`)
    }
    return schemaIds.get(text)
  }

  // These count even where they are inherited, and what is not data becomes a null that is refused.
  const RESTRICTING = ['agentType', 'isolation', 'disallowedTools', 'bashCommandClamp', 'readOnly']

  function describeCall(prompt, options, phase) {
    const command = { event: 'call', call: issued.call + 1, phase }
    command.prompt = isPrimitive(prompt) ? String(prompt) : `[${typeof prompt}]`
    if (typeof options !== 'object' || options === null || isArray(options)) return command
    command.options = { __proto__: null }
    const restricting = isFormat1 ? [] : RESTRICTING
    for (const name of new Set([...Object.keys(options), ...restricting])) {
      const value = options[name]
      if (value === undefined || value === null) continue
      if (name === 'label' || name === 'phase') command[name] = toText(value) || command[name]
      else if (restricting.includes(name)) command.options[name] = copy(value, 2) ?? null
      else if (name !== 'schema') command.options[name] = copy(value, 2)
      else if (value) command.options.schema = schemaId(value)
    }
    return command
  }

  const labelOf = prompt => prompt.slice(0, 1000).trim().replace(/\s+/g, ' ').slice(0, 60)

  const NESTED = 'workflow() cannot be called from within a child workflow: nesting is limited to one level'

  // Returns the globals of one script: the main one, or a child with `inner` set.
  function globalsFor(args, inner) {
    let currentPhase = inner?.phase
    const say = (text, swallowed) =>
      issue({ event: 'log', text: inner ? `[${inner.name}] ${text}` : text, swallowed })

    function agent(prompt, options) {
      // A rejection would not stop a loop that has run past the limit on calls.
      if (ending) throw new Error('The workflow has ended')
      const frame = caller(!isFormat1)
      return new Promise((resolve, reject) => {
        const command = describeCall(prompt, options, currentPhase)
        command.line = frame.line
        if (inner) Object.assign(command, { child: inner.child, phase: inner.phase })
        issue(command)
        // Only a label is ever made of the prompt, so a long one is not kept while its call waits.
        const label = command.label ?? (command.prompt.length > 1000 ? labelOf(command.prompt) : undefined)
        calls[command.call - 1] = { resolve, reject, frame, label, prompt: label ?? command.prompt }
        callsWaiting++
      })
    }

    // Runs `work` for each item, where an error gives null. No async function and no Promise.all:
    // they would double the memory that each waiting item holds.
    const fanOut = (kind, items, work) => new Promise((resolve, reject) => turns.push(() => {
      let left = items.length
      function settle(index, value) {
        items[index] = value
        if (--left > 0) return
        try {
          resolve(copy(items))
        } catch (error) {
          reject(error)
        }
      }
      function drop(index, error) {
        say(`${kind}[${index}] failed: ${messageOf(error)}`, true)
        settle(index, null)
      }
      if (!left) resolve([])
      items.forEach((item, index) => {
        try {
          Promise.resolve(work(item, index)).then(value => settle(index, value), error => drop(index, error))
        } catch (error) {
          drop(index, error)
        }
      })
    }))

    const refuse = message => Promise.reject(hostError('TypeError', message, caller()))
    const allFunctions = list => list.findIndex(each => typeof each !== 'function') < 0

    function parallel(thunks) {
      if (!isArray(thunks) || !allFunctions(thunks)) {
        return refuse('parallel() takes an array of functions, not of promises: write () => agent(...)')
      }
      return fanOut('parallel', [...thunks], thunk => thunk())
    }

    function pipeline(items, ...stages) {
      if (!isArray(items) || !allFunctions(stages)) {
        return refuse('pipeline() takes an array of items, then a function for each stage')
      }
      return fanOut('pipeline', [...items], async (item, index) => {
        let value = await item
        for (const stage of stages) {
          if (value === null) break
          value = await stage(value, item, index)
        }
        return value
      })
    }

    function workflow(reference, childArgs) {
      const frame = caller()
      return new Promise((resolve, reject) => {
        if (inner) throw hostError('Error', isFormat1 ? 'A child workflow cannot call workflow()' : NESTED, frame)
        const target = typeof reference === 'string' ? { name: reference } : { path: reference?.scriptPath }
        if (typeof (target.name ?? target.path) !== 'string') {
          throw hostError('TypeError', 'workflow() takes a name or { scriptPath }', frame)
        }
        const [child, args] = [issued.child + 1, copy(childArgs)]
        issue({ event: 'child', child, ...target })
        children.set(child, { resolve, reject, frame, args })
      })
    }

    function phase(title) {
      if (inner) return
      currentPhase = toText(title)
      issue({ event: 'phase', title: currentPhase })
    }

    function setTimeout(callback, delay) {
      const timer = issued.timer + 1
      issue({ event: 'timer', timer, ms: Math.min(Math.max(Math.trunc(Number(delay)) || 0, 0), 2 ** 31) })
      timers.set(timer, () => {
        try {
          callback()
        } catch (error) {
          say(`a timer's callback failed: ${messageOf(error)}`, true)
        }
      })
      return timer
    }

    function clearTimeout(id) {
      const timer = typeof id === 'string' ? Number(id) : id
      if (timers.delete(timer)) issue({ event: 'clear', timer })
    }

    const printer = prefix => (...parts) => say(prefix + parts.map(toText).join(' '))
    const print = printer('')
    const globals = {
      agent, parallel, pipeline, workflow, phase, setTimeout, clearTimeout, args,
      log: message => say(toText(message)),
      console: { log: print, info: print, debug: print, warn: printer('[warn] '), error: printer('[error] ') },
      budget: Object.freeze({
        total: tokens.total,
        spent: () => tokens.spent,
        remaining: () => (tokens.total === null ? Infinity : Math.max(0, tokens.total - tokens.spent)),
      }),
    }
    return plugin ? plugin.globals(globals) : globals
  }

  // Each script gets a copy of the global object, so what it puts there no other script sees.
  function globalObject(args, inner) {
    const own = isFormat1
      ? { __proto__: globalThis }
      : Object.create(Object.prototype, Object.getOwnPropertyDescriptors(globalThis))
    const given = Object.getOwnPropertyDescriptors({ ...globalsFor(args, inner), globalThis: own })
    return Object.defineProperties(own, given)
  }

  async function runChild(script, { child, name }, args) {
    timesRun.set(name, (timesRun.get(name) ?? 0) + 1)
    const phase = timesRun.get(name) > 1 ? `▸ ${name} #${timesRun.get(name)}` : `▸ ${name}`
    issue({ event: 'log', text: `▸ running dynamic workflow ${name}` })
    const value = await script.call(globalObject(args, { child, name, phase }))()
    issue({ event: 'log', text: `▸ ${name} done` })
    return copy(value)
  }

  function take(pending, number) {
    const taken = pending.get(number)
    pending.delete(number)
    return taken
  }

  let main
  // The `load` input whose body the host is compiling, and the workflow() that waits for it.
  let loading

  const inputs = {
    load(input) {
      const waiting = take(children, input.child)
      if (input.child && !waiting) return
      if (input.error !== undefined) return void waiting.reject(hostError('Error', input.error, waiting.frame))
      errors.register(input)
      loading = { input, waiting }
      return input.body
    },

    start(input) {
      started = true
      tokens.total = input.budget ?? null
      isFormat1 = input.format === 1
      if (isFormat1) Object.assign(globalThis, globalsFor(input.args))
      main.call(isFormat1 ? { __proto__: null } : globalObject(input.args))().then(finish).catch(error => fail(failureOf(error, 'script')))
    },

    result({ call, value, spent, error, throws }) {
      const waiting = calls[call - 1]
      if (!waiting) return
      calls[call - 1] = undefined
      callsWaiting--
      tokens.spent += spent ?? 0
      if (throws) return void waiting.reject(hostError('Error', error, waiting.frame))
      waiting.resolve(value)
      if (error === undefined) return
      const label = waiting.label ?? labelOf(waiting.prompt)
      issue({ event: 'log', text: `[${label}] failed: ${error}` })
    },

    fire: ({ timer }) => void take(timers, timer)?.(),
  }

  const host = {
    feed(line) {
      if (ending) return
      const input = parse(line)
      after = input.delivery
      try {
        plugin?.fed(input)
        return inputs[input.input](input)
      } catch (error) {
        fail(failureOf(error, 'script'))
      }
    },

    turn() {
      const start = ending ? undefined : turns[turnsTaken]
      if (!start) {
        if (turnsTaken) [turns, turnsTaken] = [[], 0]
        if (started && !callsWaiting && !timers.size && !children.size) fail(STALLED)
        return false
      }
      turns[turnsTaken++] = undefined
      try {
        start()
      } catch (error) {
        fail(failureOf(error, 'script'))
      }
      return true
    },

    compiled(script) {
      const { input, waiting } = loading
      if (waiting) runChild(script, input, waiting.args).then(waiting.resolve, waiting.reject)
      else main = script
    },

    refused(report) {
      const failure = failureOf({ message: report.split('\n')[0], stack: report }, 'syntax')
      const { waiting, input } = loading
      if (!waiting) return fail({ ...failure, stack: undefined })
      const where = [input.path, failure.position?.line, failure.position?.column].join(':')
      waiting.reject(hostError('Error', `${where}: ${failure.message}`, waiting.frame))
    },

    drain,
  }
  return name => host[name]
})

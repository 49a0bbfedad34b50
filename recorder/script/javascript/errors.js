// Turns the engine's stack traces into places in the user's files.
(() => {
  'use strict'
  // The engine knows the nth script that it compiled as `script#n`, below one line of wrapper.
  const FRAME = /script#(\d+):(\d+):(\d+)/
  // What `equality.py` adds to a line.
  const ADDED = / __joined\(|\)\/\*joined\*\//g
  const scripts = []

  function positionOf([, script, line, column]) {
    const { path, body } = scripts[script]
    const lines = body.split('\n')
    if (line - 1 > lines.length) {
      const last = body.trimEnd().split('\n')
      return { file: path, line: last.length, column: last.at(-1).replace(ADDED, '').length + 1 }
    }
    // The engine counts bytes; editors count characters.
    const text = lines[line - 2] ?? ''
    let [characters, bytes, units] = [1, 1, 0]
    for (const character of text) {
      if (bytes >= column) break
      const code = character.codePointAt(0)
      bytes += code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4
      characters++
      units += character.length
    }
    for (const { index, 0: added } of text.matchAll(ADDED)) {
      characters -= Math.min(added.length, Math.max(0, units - index))
    }
    return { file: path, line: line - 1, column: characters }
  }

  function messageOf(error) {
    try {
      if (Object(error) !== error) return String(error)
      return typeof error.message === 'string' ? error.message : JSON.stringify(error) ?? String(error)
    } catch {
      return 'an error that cannot be shown'
    }
  }

  function failureOf(error, kind) {
    const failure = { kind, message: messageOf(error) }
    try {
      if (typeof error.name === 'string') failure.message = `${error.name}: ${failure.message}`
      const frames = error.stack.split('\n').filter(frame => FRAME.test(frame))
      failure.position = positionOf(FRAME.exec(frames[0]))
      failure.stack = frames.join('\n').replace(new RegExp(FRAME, 'g'), (...frame) => {
        const { file, line, column } = positionOf(frame)
        return `${file}:${line}:${column}`
      })
    } catch {
      // Anything can be thrown, and only an Error has a stack.
    }
    return failure
  }

  // The engine puts a call at the last thing that its arguments compute. People look for `agent(`.
  function atCallSite([, script, line, column]) {
    const isAfter = (row, byte) => line - 1 > row || (line - 1 === row && column >= byte)
    const site = scripts[script].calls?.findLast(
      ([row, byte, lastRow, end]) => isAfter(row, byte) && !isAfter(lastRow, end),
    )
    return site && FRAME.exec(`script#${script}:${site[0] + 1}:${site[1]}`)
  }

  // The innermost frame of the user's code, and its line. Every call asks, so the trace is kept
  // short (this function, a primitive, a wrapper, the user's) and each one is parsed once.
  const callers = new Map()
  function caller(isAgent) {
    const limit = Error.stackTraceLimit
    Error.stackTraceLimit = 4
    const { stack } = new Error()
    Error.stackTraceLimit = limit
    if (!callers.has(stack)) {
      const frame = FRAME.exec(stack)
      const [text = 'host', , line] = (isAgent && frame && atCallSite(frame)) || frame || []
      callers.set(stack, { text, line: line && line - 1 })
    }
    return callers.get(stack)
  }

  // As in Claude Code, an error from the host is a plain object and not an Error.
  const hostError = (name, message, frame) => Object.defineProperty(
    { name, message, stack: `    at ${frame.text}` },
    'toString',
    { value: () => `${name}: ${message}` },
  )

  return { register: script => scripts.push(script), messageOf, failureOf, caller, hostError }
})()

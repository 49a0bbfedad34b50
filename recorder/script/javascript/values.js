// What happens to a value that leaves a script, or comes back from a fan-out or a child.
((maxNesting, maxCharacters) => {
  'use strict'
  const { stringify } = JSON
  const { keys, defineProperty } = Object
  const { isArray } = Array

  // Own enumerable data only: a Map or a Date becomes {}, and functions vanish.
  function copy(value, depth = 0, copies = new Map()) {
    if (typeof value === 'function') return undefined
    if (typeof value !== 'object' || value === null) return value
    if (copies.has(value)) return copies.get(value)
    if (depth >= maxNesting) throw new RangeError(`A value is nested more than ${maxNesting} levels deep`)
    const clone = isArray(value) ? [] : {}
    copies.set(value, clone)
    if (isArray(value)) {
      for (let index = 0; index < value.length; index++) clone.push(copy(value[index], depth + 1, copies))
      return clone
    }
    for (const key of keys(value)) {
      const item = value[key]
      if (typeof item === 'function') continue
      const copied = copy(item, depth + 1, copies)
      // Assignment would trip over `__proto__` and the frozen `constructor`.
      if (key in clone) defineProperty(clone, key, { value: copied, enumerable: true, writable: true, configurable: true })
      else clone[key] = copied
    }
    return clone
  }

  function toJson(value) {
    const text = stringify(value)
    if (text.length > maxCharacters) throw new RangeError(`A value is longer than ${maxCharacters} characters as JSON`)
    return text
  }

  const isPrimitive = value => Object(value) !== value

  function toText(value) {
    if (isPrimitive(value) || value instanceof Error) return String(value)
    try {
      return stringify(value) ?? '[object]'
    } catch {
      return '[object]'
    }
  }

  return { copy, toJson, toText, isPrimitive }
})

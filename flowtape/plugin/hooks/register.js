// The mod. Older clients refuse one that passes `$` to an imported function, so each file that
// needs `$` registers hooks of its own.
import { keepCaps } from './caps.js'
import { record } from './recording.js'

export function register(on, options) {
  const program = options.program || 'flowtape'
  keepCaps(on, program)
  record(on, program)
}

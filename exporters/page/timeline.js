// The calls against time, by phase or sorted. Only the rows in sight exist, so any number scrolls alike.

// The same as --row in the style sheet.
const ROW = 26
const SPARE_ROWS = 8
const CALLS_WITHOUT_MINIMAP = 40
const TICKS = [1, 2, 5, 10, 20, 50, 100, 200, 500].map(ms => ms * 1000)
  .concat([1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600].map(s => s * SECOND))
// The largest comes first. As in `flowtape usage`, tokens decide where no price is known.
const ORDERS = new Map(Object.entries({
  time: (a, b) => timeOf(b) - timeOf(a),
  tokens: (a, b) => tokensOf(b.usage) - tokensOf(a.usage),
  cost: (a, b) => b.usage.priced_usd - a.usage.priced_usd || tokensOf(b.usage) - tokensOf(a.usage),
}))

const share = time => `${Math.min(100, Math.max(0, (100 * time) / attempt.span))}%`
const kindOf = call => (call.state === 'done' && attempt.critical.has(call.call) ? 'critical' : call.state)
const keyOf = row => (row.calls ? `phase ${row.title}` : row.call)

class Timeline {
  #list = byId('timeline')
  #canvas = byId('rows')
  // Calls. Unless they are sorted, each phase's come after a heading of the form { title, calls }.
  #rows = []
  #nodes = new Map()
  #chosen = null
  #minimap = new Minimap(index => (this.#list.scrollTop = index * ROW - this.#list.clientHeight / 2))

  /** Both get a call's number. */
  constructor({ onOpen, onMove }) {
    this.onOpen = onOpen
    this.onMove = onMove
    this.#list.addEventListener('scroll', () => this.#draw(), { passive: true })
    this.#list.addEventListener('keydown', event => this.#press(event))
    new ResizeObserver(() => attempt && this.#drawAfresh()).observe(this.#list)
  }

  /** If these are `newer` forms of the same calls, the row at the top stays there, whatever is added above it. */
  show(calls, sort, { newer }) {
    const { scrollTop } = this.#list, top = Math.floor(scrollTop / ROW), anchor = scrollTop > 0 && this.#rows[top]
    this.#rows = ORDERS.has(sort) ? calls.toSorted(ORDERS.get(sort))
      : [...Map.groupBy(calls, call => call.phase)].flatMap(([title, calls]) => [{ title, calls }, ...calls])
    this.#canvas.style.height = `${this.#rows.length * ROW}px`
    this.#list.style.setProperty('--digits', `${String(attempt.calls.length).length}ch`)
    byId('minimap').hidden = attempt.calls.length <= CALLS_WITHOUT_MINIMAP
    this.#minimap.draw(this.#rows)
    const moved = anchor ? this.#rows.findIndex(row => keyOf(row) === keyOf(anchor)) : -1
    if (!newer) this.#list.scrollTop = 0
    else if (moved >= 0 && moved !== top) this.#list.scrollTop = scrollTop + (moved - top) * ROW
    this.#drawAfresh()
  }

  choose(number) {
    this.#chosen = number
    const top = this.#rows.findIndex(row => row.call === number) * ROW, list = this.#list
    if (top >= 0) list.scrollTop = Math.min(top, Math.max(list.scrollTop, top + ROW - list.clientHeight))
    this.#draw()
  }

  focus() {
    this.#list.focus({ preventScroll: true })
  }

  #press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return
    const calls = this.#rows.filter(row => !row.calls), at = calls.findIndex(row => row.call === this.#chosen)
    const page = Math.floor(this.#list.clientHeight / ROW) - 1
    const step = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1, PageDown: page, PageUp: -page,
      Home: -Infinity, End: Infinity, Enter: 0, ' ': 0 }[event.key]
    if (step === undefined || !calls.length) return
    event.preventDefault()
    const { call } = calls[Math.max(0, Math.min(calls.length - 1, at + step))]
    this.choose(call)
    if (step) this.onMove(call)
    else this.onOpen(call)
  }

  #drawAfresh() {
    this.#drawAxis()
    this.#draw({ afresh: true })
  }

  #draw({ afresh = false } = {}) {
    const { scrollTop, clientHeight } = this.#list
    const first = Math.max(0, Math.floor(scrollTop / ROW) - SPARE_ROWS)
    const rows = this.#rows.slice(first, Math.ceil((scrollTop + clientHeight) / ROW) + SPARE_ROWS)
    const fit = this.#fitter(), before = this.#nodes
    this.#minimap.frame(scrollTop / ROW, clientHeight / ROW)
    this.#nodes = new Map()
    this.#list.removeAttribute('aria-activedescendant')
    let previous = null
    rows.forEach((row, index) => {
      let node = before.get(keyOf(row))
      if (!node || afresh) {
        const fresh = row.calls ? phaseRow(row, fit) : callRow(row, fit, () => this.onOpen(row.call))
        // A row that is replaced between a press and its release would lose the click.
        if (node) update(node, fresh)
        node ??= fresh
      }
      node.style.top = `${(first + index) * ROW}px`
      if (!row.calls) node.ariaSelected = row.call === this.#chosen
      if (row.call === this.#chosen) this.#list.setAttribute('aria-activedescendant', node.id)
      this.#nodes.set(keyOf(row), node)
    })
    for (const [key, node] of before) this.#nodes.has(key) || node.remove()
    for (const node of this.#nodes.values()) {
      const next = previous ? previous.nextSibling : this.#canvas.firstChild
      previous = node === next ? node : this.#canvas.insertBefore(node, next)
    }
  }

  /** Return a function that shortens a name to the first column, less its dot and number. */
  #fitter() {
    const { fontSize, fontFamily } = getComputedStyle(this.#list)
    const width = byId('columns').firstElementChild.offsetWidth - 26 - 8 * String(attempt.calls.length).length
    return (text, weight) => {
      const fitted = withinWidth(text, width, `${weight} ${fontSize} ${fontFamily}`, attempt.tellingEnds.get(text))
      return having(element('bdi.label', fitted), { title: text.slice(0, 1000) })
    }
  }

  #drawAxis() {
    const axis = byId('axis'), { span } = attempt
    axis.parentNode.style.marginRight = byId('minimap').style.marginRight = `${this.#list.offsetWidth - this.#list.clientWidth}px`
    const most = Math.max(1, axis.clientWidth / 64)
    const step = TICKS.find(each => span / each <= most) ?? Math.ceil(span / most)
    this.#list.style.setProperty('--tick', `${(100 * step) / span}%`)
    axis.replaceChildren(...Array.from({ length: Math.floor(span / step) + 1 }, (_, index) => {
      const tick = element('span.tick', index ? duration(index * step).replace(/\.0(?=s)|(?<=[mh])00[sm]$/, '') : '0')
      tick.style.left = share(index * step)
      return tick
    }))
  }
}

function bar(kind, from, to) {
  const node = element(`i.bar.${kind}`)
  node.style.left = share(from - attempt.started_at)
  node.style.width = share(to - from)
  return node
}

const spentCells = usage => [element('span.number.tokens', tokensOf(usage) > 0 && tokens(usage, compact)),
  element('span.number.cost', tokensOf(usage) > 0 && cost(usage))]

function phaseRow({ title, calls }, fit) {
  const from = calls.reduce((first, call) => Math.min(first, call.made_at), Infinity)
  const to = calls.reduce((last, call) => Math.max(last, endOf(call)), 0)
  const node = element('div.row.phase',
    element('span.name', fit(title ?? 'No phase', 600), element('span.note', whole(calls.length))),
    element('span.track', bar('extent', from, to)), element('span.number', duration(to - from)), spentCells(usageOf(calls)))
  return having(node, { role: 'presentation' })
}

function callRow(call, fit, onclick) {
  const node = element('div.row.call',
    element('span.name', element(`i.dot.${call.state}`), element('span.index', call.call), fit(call.label, 400)),
    element('span.track', barsOf(call)),
    element('span.number.time', call.started_at ? duration(timeOf(call)) : call.state), spentCells(call.usage))
  const ariaLabel = `Call ${call.call}, ${call.label.slice(0, 200)}, ${call.state}`
  return having(node, { id: `call-${call.call}`, role: 'option', ariaLabel, title: call.why?.text ?? '', onclick })
}

function barsOf(call) {
  const end = endOf(call), barrier = attempt.barrierOf.get(call.call)
  const waiting = barrier && bar('wait', end, barrier.opened_at)
  if (call.origin) return [waiting, bar('reused', end, end)]
  const tries = call.tries.map(([from, to], index) => bar(index < call.tries.length - 1 ? 'retried' : kindOf(call), from, to ?? end))
  // The line runs on behind the tries, so a pause between two of them reads as queueing too.
  return [bar('queue', call.made_at, end), waiting, tries.length || call.state !== 'failed' ? tries : bar('failed', end, end)]
}

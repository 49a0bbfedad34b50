// Every row of the timeline at once, for runs that outgrow the screen.

// Rows that share a pixel share a stroke, so painting costs the same for any number of calls.
const BANDS = 112

class Minimap {
  #map = byId('minimap')
  #length = 0

  /** `onPick` gets the index of the row that the pointer is on. */
  constructor(onPick) {
    const pick = event => {
      if (!event.buttons) return
      const { top, height } = this.#map.getBoundingClientRect()
      this.#map.setPointerCapture(event.pointerId)
      onPick(((event.clientY - top) / height) * this.#length)
    }
    this.#map.addEventListener('pointerdown', pick)
    this.#map.addEventListener('pointermove', pick)
  }

  draw(rows) {
    const picture = this.#map.querySelector('svg'), strokes = {}, titles = []
    this.#length = rows.length
    picture.setAttribute('viewBox', `0 0 ${attempt.span / 1000} ${BANDS}`)
    const stroke = (kind, from, to, index) => {
      const bands = (strokes[kind] ??= []), band = Math.floor((BANDS * (index + 0.5)) / rows.length)
      const [first, last] = bands[band] ?? [from, to]
      bands[band] = [Math.min(first, from), Math.max(last, to)]
    }
    const outline = ([from, to], band) => `M${(from - attempt.started_at) / 1000} ${band + 0.5}h${(to - from) / 1000}`
    rows.forEach((row, index) => {
      if (row.calls) return titles.push([row.title ?? 'No phase', index / rows.length])
      stroke('queue', row.made_at, row.started_at ?? endOf(row), index)
      if (row.started_at || row.origin || row.state === 'failed') stroke(kindOf(row), row.started_at ?? endOf(row), endOf(row), index)
    })
    for (const path of picture.children) path.setAttribute('d', strokes[path.classList[0]]?.map(outline).join('') ?? '')
    this.#name(titles)
  }

  /** Mark the rows that are in sight. */
  frame(first, number) {
    Object.assign(byId('window').style,
      { top: `${(100 * first) / this.#length}%`, height: `${(100 * number) / this.#length}%` })
  }

  #name(titles) {
    // A title needs a seventh of the height, so one that would overlap the last is left out.
    let free = 0
    byId('titles').replaceChildren(...titles.flatMap(([title, at]) => {
      const top = Math.min(Math.max(at, free), 6 / 7)
      if (top < free || top - at > 1 / 7) return []
      free = top + 1 / 7
      const node = element('span.label', brief(title, 32))
      node.style.top = `${100 * top}%`
      return [node]
    }))
  }
}

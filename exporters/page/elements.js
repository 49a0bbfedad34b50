// Making and renewing elements. Strings only ever become text nodes, so a run's markup stays text.

const byId = id => document.getElementById(id)
// Not `0` or '', which are worth showing.
const present = children => children.flat(Infinity).filter(child => child != null && child !== false)

/** `name` is a tag with classes, as in 'span.pill'. Children that are null or false are left out. */
function element(name, ...children) {
  const [tag, ...classes] = name.split('.')
  const node = document.createElement(tag)
  if (classes.length) node.className = classes.join(' ')
  for (const child of present(children)) node.append(child)
  return node
}

const having = Object.assign
const button = (name, onclick, ...children) => having(element(name, ...children), { type: 'button', onclick })
const keyed = (key, node) => having(node, { key })
/** A run's own words, which keep their direction and do not reorder what stands around them. */
const own = text => element('bdi', text)
const dotted = parts => parts.filter(Boolean).flatMap((part, index) => (index ? [' · ', part] : [part]))

/**
 * Give `parent` these children, changing only what differs, so that scrolling, focus, selected text and
 * open folds outlast an update. Nodes are paired by their `key`, or else in order.
 */
function renew(parent, ...children) {
  const unpaired = Map.groupBy(parent.childNodes, node => node.key ?? node.nodeName)
  const paired = present(children).map(child => {
    const fresh = typeof child === 'object' ? child : new Text(child)
    const old = unpaired.get(fresh.key ?? fresh.nodeName)?.shift()
    if (old) update(old, fresh)
    return old ?? fresh
  })
  for (const nodes of unpaired.values()) nodes.forEach(node => node.remove())
  let next = parent.firstChild
  for (const node of paired) {
    if (node === next) next = next.nextSibling
    else parent.insertBefore(node, next)
  }
}

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) return old.data === fresh.data || (old.data = fresh.data)
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name)
    if (name === 'open' || value === old.getAttribute(name)) continue
    // The page's policy allows no style attribute to be set.
    if (name === 'style') old.style.cssText = fresh.style.cssText
    else if (value === null) old.removeAttribute(name)
    else old.setAttribute(name, value)
  }
  having(old, { onclick: fresh.onclick, inFull: fresh.inFull })
  renew(old, old.isInFull && old.inFull ? old.inFull() : [...fresh.childNodes])
}

/** Make a node show `inFull()` from now on. */
function showInFull(node) {
  node.isInFull = true
  renew(node, node.inFull())
}

/** Its content is made when it is first opened. */
function folded(title, content) {
  const summary = () => element('summary', title())
  const onclick = ({ currentTarget: node }) => node.isInFull || showInFull(node)
  return having(element('details', summary()), { onclick, inFull: () => [summary(), content()] })
}

const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u200f\u202a-\u202e\u2066-\u2069]/
const QUOTED = /("(?:[^"\\\n]|\\.)*")/
// The quoted words and the labels in one of flowtape's sentences.
const CITED = /((?<=")[^"]*(?=")|(?<=\()[^()]*(?=\)))/

/** Set apart each match of `pattern`, so that the text around it stays in order. */
function apart(text, pattern) {
  return RIGHT_TO_LEFT.test(text) ? text.split(pattern).map((part, index) => (index % 2 ? own(part) : part)) : text
}

const sentence = text => apart(text, CITED)
const MOST_CHARACTERS = 20_000

/** A block of text. Laying out megabytes takes seconds, so the rest comes on request. */
function block({ text, json }, layOut = json ? part => apart(part, QUOTED) : part => part) {
  const showAll = ({ target: { parentNode: node } }) => (showInFull(node), node.focus())
  const rest = text.length > MOST_CHARACTERS && ['… ', button('button.link', showAll, `Show all ${whole(text.length)} characters`)]
  const node = element(json ? 'pre.block.code' : 'pre.block', layOut(text.slice(0, MOST_CHARACTERS)), rest)
  return having(node, { tabIndex: 0, inFull: () => layOut(text) })
}

const graphemes = new Intl.Segmenter()
const ruler = document.createElement('canvas').getContext('2d')

/** Shorten a text until `fits` accepts it. Keep its start, and what stands before the index `until`. */
function shortened(text, fits, until = text.length) {
  if (text.length <= 400 && fits(text)) return text
  const split = part => Array.from(graphemes.segment(part), each => each.segment)
  const start = split(text.slice(0, 200)), end = split(text.slice(Math.max(0, until - 200), until))
  const keeping = length => (until <= length ? `${start.slice(0, length).join('')}…`
    : `${start.slice(0, length * 0.4).join('')}…${end.slice(-Math.ceil(length * 0.6)).join('')}${until < text.length ? '…' : ''}`)
  let [least, most] = [1, start.length]
  while (least < most) {
    const length = Math.ceil((least + most) / 2)
    if (fits(keeping(length))) least = length
    else most = length - 1
  }
  return keeping(least)
}

/** For each text, the end of the word that tells it from the one that is most like it. */
function tellingEnds(texts) {
  const sorted = [...new Set(texts)].sort(), ends = new Map()
  const shared = (text, other = '') => {
    let length = 0
    while (length < text.length && text[length] === other[length]) length++
    return length
  }
  sorted.forEach((text, index) => {
    const fork = Math.max(shared(text, sorted[index - 1]), shared(text, sorted[index + 1]))
    const end = fork + /^.?[\p{L}\p{M}\p{N}]{0,8}/su.exec(text.slice(fork, fork + 20))[0].length
    // A short rest, such as a file's suffix, is worth its room.
    if (fork > 0 && text.length - end > 8) ends.set(text, end)
  })
  return ends
}

const brief = (text, length = 80) => own(shortened(text, part => part.length <= length))
const withinWidth = (text, width, font, until) => shortened(text, part => having(ruler, { font }).measureText(part).width <= width, until)

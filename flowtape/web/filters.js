// The controls that narrow the list and a search. They are those of `flowtape ls`, and a few more.

const PERIODS = { '1h': 'Last hour', '24h': 'Last 24 hours', '7d': 'Last 7 days', '30d': 'Last 30 days' }
const folderName = path => path.split('/').findLast(Boolean) ?? path
const isNarrowed = () => FILTERS.some(name => state().has(name))

function showChoices(id, any, values, textOf = String) {
  const select = byId(id), chosen = id === 'tag' ? '' : (state().get(id) ?? '')
  const offered = [...new Set([...values, chosen])].filter(Boolean)
  renew(select, new Option(any, ''), offered.map(value => new Option(textOf(value), value)))
  select.value = chosen
  select.hidden = !offered.length
  select.classList.toggle('set', Boolean(chosen))
}

function filterChip(name, value, ...children) {
  const node = keyed(value, button('button.chip', () => toggle(name, value), ...children))
  node.ariaPressed = state().getAll(name).includes(value)
  return node
}

function showFilters({ choices, statuses }) {
  const tags = state().getAll('tag')
  const isOnly = path => choices.project.filter(each => folderName(each) === folderName(path)).length === 1
  renew(byId('names'), choices.name.map(name => new Option(name)))
  showChoices('since', 'Any time', Object.keys(PERIODS), value => PERIODS[value] ?? `Since ${value}`)
  showChoices('backend', 'Any backend', choices.backend)
  showChoices('project', 'Any project', choices.project, path => (isOnly(path) ? folderName(path) : path))
  showChoices('user', 'Any user', choices.user)
  showChoices('tag', 'Tag', choices.tag.filter(tag => !tags.includes(tag)))
  renew(byId('chosen-tags'), tags.map(tag => filterChip('tag', tag, own(tag), element('span.note', '×'))))
  renew(byId('statuses'), Object.entries(statuses)
    .filter(([status, number]) => number || state().getAll('status').includes(status))
    .map(([status, number]) => filterChip('status', status, element(`i.dot.${status}`), status, element('span.note', whole(number)))))
  byId('clear').hidden = !isNarrowed()
}

/** A run has one value for a key, so a second one takes the place of the first. */
function chooseTag(tag) {
  const key = tag.slice(0, tag.indexOf('=') + 1)
  go({ tag: [...state().getAll('tag').filter(each => !each.startsWith(key)), tag] })
}

for (const id of ['since', 'backend', 'project', 'user']) byId(id).onchange = ({ target }) => go({ [id]: target.value })
byId('tag').onchange = ({ target }) => chooseTag(target.value)
byId('clear').onclick = () => go(Object.fromEntries(FILTERS.map(name => [name, null])))

for (const id of ['name', 'text']) {
  let timer
  byId(id).oninput = ({ target }) => {
    clearTimeout(timer)
    // Back undoes the whole word, not its last letter.
    const typed = () => go({ [id]: target.value.trim() && target.value, old: null, new: null }, { replace: state().has(id) })
    timer = setTimeout(typed, 200)
  }
}

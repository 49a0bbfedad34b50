// What a search found, run by run.

function highlighted({ excerpt, parts }) {
  return having(element('span.excerpt', parts ? [parts[0], element('mark', parts[1]), parts[2]] : excerpt), { dir: 'auto' })
}

function matchItem(run, match) {
  const place = match.call ? { attempt: match.attempt, call: match.call } : { attempt: match.attempt }
  const where = `${match.call ? `call ${match.call}` : 'the run'}${run.attempts > 1 ? `, attempt ${match.attempt}` : ''}`
  return element('li', link('a.match', pageOf(run.id, place),
    element('span.note', where), element(`span.field.${match.field}`, match.field), highlighted(match)))
}

function showMatches({ runs, more, unreadable }) {
  const number = sum(runs, run => run.matches.length)
  const found = `${whole(number)} ${number === 1 ? 'match' : 'matches'} in ${count(runs.length, 'run')}`
  const showMore = () => go({ most: 2 * number }, { replace: true })
  const card = ({ run, matches }) => element('section.card.found',
    element('header', link('a.run', pageOf(run.id), own(run.name || run.id)), statusPill(run.status),
      element('code.note', run.id), element('time.note', moment(run.started_at))),
    element('ol', matches.map(match => matchItem(run, match))))
  renew(byId('search-view'),
    unreadable.map(problem => element('p.banner', problem)),
    element('p.note', !number ? `Nothing was found${isNarrowed() ? ' in the runs that fit the filters' : ''}.` : more ? `The latest ${found}` : found),
    runs.map(card),
    more && button('button.link', showMore, 'Show more'))
}

// One call in full, beside the timeline or, on a phone, over it.

const part = (title, ...content) => keyed(title, element('section', element('h3', title), content))
const foldedValue = (title, value) => keyed(title, folded(() => title, () => block(value)))

/** `detail` is missing while it loads. */
function describeCall(call, detail, { close, widen }) {
  const header = element('header', having(element('h2', brief(call.label, 120)), { title: call.label.slice(0, 1000) }),
    pill(call.state), detail?.dry && pill('dry'),
    having(button('button.quiet.widen', widen, '↔'), { ariaLabel: 'Switch between wide and narrow' }),
    having(button('button.quiet', close, '✕'), { ariaLabel: 'Close' }))
  if (!detail) return [header, nothing('Loading…')]
  const { error, work, options, schema } = detail
  return [
    header,
    element('dl.facts', factsOf(call, detail).filter(([, fact]) => fact).map(([name, fact]) => [element('dt', name), element('dd', fact)])),
    error && part('Error', element('div.failed', block({ text: error.message }), element('p.note', error.kind))),
    part('Prompt', block(work.prompt)),
    work.result && part('Result', block(work.result)),
    contextChart(work.tries),
    work.tries.length > 0 && part('Tries', element('ol.tries', work.tries.map((each, index) =>
      describeTry(each, index, Boolean(error) && index === work.tries.length - 1)))),
    detail.files && filesOf(call, detail.files),
    work.patch ? describePatch(work.patch) : detail.files?.changed.length > 0 && leftOut('The patch'),
    call.label.length > 120 && foldedValue('Label', { text: call.label }),
    options && foldedValue('Options', options),
    schema && foldedValue('Schema', run.schemas[schema]),
  ]
}

function factsOf(call, { cached, check, worktree, place, model_asked: asked = 'the default', models_used: models = [], unchecked, wrote }) {
  const { started_at: started, origin, usage, why } = call
  const barrier = attempt.barrierOf.get(call.call), used = models.join(', ')
  const link = callLink({ attempt: attempt.number, call: call.call }, `#${call.call}`)
  return [
    ['Call', dotted([link, call.phase && brief(call.phase), place && own(place), attempt.critical.has(call.call) && 'critical path'])],
    ['Reused', origin && ['from ', refLink(origin)]],
    ['Cached', cached && `from call ${cached.call} of ${cached.run_id}`],
    [started ? 'Why it ran' : 'Not reused', why && [sentence(why.text), why.cause && callLinks([why.cause])]],
    [check?.decision === 'kept' ? 'Kept' : 'Stale', check && check.message !== why?.text && sentence(check.message)],
    ['Model', used && used !== asked ? `${used} (asked for ${asked})` : asked],
    ['Time', started && `queued ${duration(started - call.made_at)} · ran ${duration(timeOf(call))}`],
    ['Barrier', barrier && `its result waited ${duration(barrier.opened_at - endOf(call))}`],
    ['Spent', tokensOf(usage) && `${tokens(usage)} tokens · ${usage.priced ? cost(usage) : 'cost unknown'}`],
    ['Files', unchecked && `${wrote ? 'it may have changed files · ' : ''}files not checked`],
    ['Worktree', worktree && `${worktree.state}: ${worktree.path}`],
  ]
}

function filesOf({ call }, { read, depends_on: inputs, changed }) {
  const dependencies = inputs.whole_tree ? [`the whole tree, because of ${inputs.whole_tree}`] : [
    ...inputs.declared.map(glob => `${glob} (declared)`),
    ...inputs.searched.map(folder => `everything below ${folder}`),
    ...inputs.listed.map(folder => `the names below ${folder}`),
    ...inputs.files]
  if (inputs.network) dependencies.push('the network or files elsewhere, which are not checked')
  const edits = changed.map(({ status, path, calls }) => {
    const others = calls.filter(each => each !== call)
    return `${status} ${path}${others.length ? ` (or by call ${others.join(', ')})` : ''}`
  })
  return Object.entries({ Read: read, 'Depends on': dependencies, Changed: edits })
    .map(([title, lines]) => lines.length > 0 && part(title, block({ text: lines.join('\n') })))
}

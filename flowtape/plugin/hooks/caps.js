// Keeps the user's caps on Claude Code's own workflow runs, and tells what a resume will cost.
//
// This file only counts. Settings, prices and the rules of reuse are asked of `flowtape hook`, ahead
// of need. An agent waits for an answer only if it could otherwise pass a cap. If none comes, the
// user is told and the run goes on: flowtape never breaks a session.

import { NO_CAPS, costOf, hasCap, mayHaveReachedCost, newLaunch, reasonToStop, reportOf, surchargeOf } from './launch.js'

// From the question. Older clients skip a hook that waits 10 s for another hook's question.
const ANSWER_MS = 8000
// flowtape prints a blank line as it starts. Without that by now, it is hung and not just busy.
const START_MS = 3000
// A late answer still counts, so the process gets longer than anything waits for it.
const PROCESS_MS = 60_000
const MOST_OUTPUT = 1_000_000
// A request's tokens leave out searches, fast mode and the like, which can multiply its cost.
const MARGIN = 10
// Before this, a mod is not asked about a workflow's agents.
const OLDEST_CLIENT = '2.1.292'

const isCap = value => value === null || typeof value === 'number'
const IS_ANSWER = {
  caps: it => isCap(it.maxAgents) && isCap(it.maxCost) && it.agents + it.cost >= 0 && it.remedies,
  price: it => it.cost + it.recorded >= 0 && it.ceilings,
  resume: it => it.notice === null || typeof it.notice === 'string',
}

let program
// By the id of the Workflow tool's call, and by the ids of the agents that it started.
const launches = new Map()
const launchOfAgent = new Map()
// By run, its latest launch in this process.
const latestLaunch = new Map()
// Whether a 'cap' question, or a 'notice', last went unanswered. Nothing then waits for the next.
const late = new Set()

export function keepCaps(on, command) {
  program = command

  on('tool.call', { tool: 'Workflow' }, async ($, e, next) => {
    const launch = addLaunch(e.tool_use_id, e.resumeFromRunId ?? '')
    launch.lookedUp = lookUpCaps($, launch)
    // The launch changes the files that the notice is worked out from, so it has to wait.
    const notice = e.resumeFromRunId && (await noticeOf($, e))
    if (notice) $.ui.log(notice)
    const launched = await next(e)
    if (!launched.result?.runId) {
      launches.delete(e.tool_use_id)
      return launched
    }
    warnIfTooOld($, launch, launched.result.runId)
    return notice ? withContext(launched, `Tell the user this. ${notice}`) : launched
  })

  on('agent.spawn', async ($, e, next) => {
    if (!e.workflow) return next(e)
    const { runId, agentIndex } = e.workflow
    // A launch that was not seen may have a past.
    const launch = launches.get(e.tool_use_id) ?? addLaunch(e.tool_use_id, runId)
    launch.run = runId
    await (launch.hasCaps ??= settleCaps($, launch).then(() => carryOverCost(launch)))
    if (launch.lacksCaps) askAgain($, launch)

    if (launch.caps.maxCost !== null && !launch.stop) await updateCost($, launch)
    // Nothing is awaited from here until the agent is counted, so no two can take the last place.
    if (!launch.stop && !launch.admitted.has(agentIndex)) {
      launch.stop = reasonToStop(launch)
      if (launch.stop) $.ui.log(`No more agents start in ${launch.run}. ${launch.stop.reason}`)
    }
    // An agent that stalled is started again under its own index, and is no new call.
    if (launch.stop && !launch.admitted.has(agentIndex)) {
      launch.refused += 1
      return { deny: `flowtape's cap was reached. ${launch.stop.reason}` }
    }
    launch.admitted.add(agentIndex)
    const started = await next(e)
    if (started.agentId) launchOfAgent.set(started.agentId, launch)
    return started
  }).catch(($, e, next) => {
    const launch = e.workflow && launches.get(e.tool_use_id)
    if (launch?.settings?.seemsCapped && !next.called) {
      tellLapse($, launch, `An agent of ${launch.run} started without a check of its cap.`)
    }
    return next(e)
  })

  // Only agents' steps, so that the main session's answers do not pass through here.
  on('turn.step', { agentId: /./ }, async function* ($, e, next) {
    learnPrice($, launchOfAgent.get(e.agentId), e.model)
    const step = yield* next(e)
    const launch = launchOfAgent.get(e.agentId)
    if (launch && step?.usage) {
      launch.unpriced.push({ model: e.model, usage: step.usage })
      learnPrice($, launch, step.usage.model)
    }
    return step
  })

  // A script can turn a refused call into null and complete, so its result alone would mislead.
  on('prompt.submit', { origin: { kind: 'task-notification' } }, async ($, e, next) => {
    for (const [id, launch] of launches) {
      if (!e.text.includes(`<tool-use-id>${id}</tool-use-id>`)) continue
      launches.delete(id)
      for (const [agent, its] of launchOfAgent) if (its === launch) launchOfAgent.delete(agent)
      // `claude -p` shows no lines of ours.
      if (launch.lapse) e = withContext(e, `Tell the user this. ${launch.lapse}`)
      if (!launch.stop) continue
      const report = reportOf(launch)
      $.ui.log(report)
      e = withContext(e, `${report} Tell the user so. Only the user may raise the cap: do not change it, and do not do the missing work in another run or by yourself unless they ask.`)
    }
    return next(e)
  })
}

async function noticeOf($, { resumeFromRunId: run, script, scriptPath, name, args }) {
  const { value, error } = await ask($, 'resume', { run, script, scriptPath, name, args }).wait()
  if (error) $.ui.log(`What this resume will cost is not known, ${error}`)
  return value?.notice
}

// Starts a question. Its `answer` has a `value` or an `error`. `wait()` gives the same, or an error
// once it is overdue.
function ask($, what, question) {
  const kind = what === 'resume' ? 'notice' : 'cap'
  const tooLate = { error: `because \`${program}\` did not answer in time.` }
  const state = { hasStarted: false, isSlow: false, isOverdue: false }
  const { promise: overdue, resolve } = Promise.withResolvers()
  const giveUp = () => {
    state.isOverdue = true
    late.add(kind)
    resolve(tooLate)
  }
  const timers = [
    $.clock.after(ANSWER_MS, giveUp),
    $.clock.after(START_MS, () => {
      state.isSlow = true
      // A cap gets all the time that there is.
      if (kind === 'notice' && !state.hasStarted) giveUp()
    }),
  ]
  const answer = answerOf($, what, question, state)
    .then(
      value => {
        if (!state.isOverdue) late.delete(kind)
        return { value }
      },
      error => {
        if (state.isSlow) late.add(kind)
        return { error: `because \`${program}\` failed. ${error.message}` }
      },
    )
    .finally(() => timers.forEach(timer => timer.cancel()))
  return { answer, wait: () => Promise.race([answer, late.has(kind) || late.has('cap') ? tooLate : overdue]) }
}

// `claude -p` would not exit during a `$.process.run`. A process from `spawn` ends with the session.
async function answerOf($, what, question, state) {
  const input = JSON.stringify({ session: await $.session.id(), ...question })
  const child = $.process.spawn({ argv: [program, 'hook', what], input })
  const { promise: timeUp, resolve } = Promise.withResolvers()
  const timer = $.clock.after(PROCESS_MS, resolve)
  const output = { stdout: '', stderr: '' }
  try {
    while (output.stdout.length + output.stderr.length < MOST_OUTPUT) {
      const piece = await Promise.race([child.next(), timeUp])
      if (!piece) throw new Error('It did not end.')
      if (piece.done) {
        if (piece.value?.code !== 0) throw new Error(output.stderr.trim().slice(-400) || 'It gave no reason.')
        break
      }
      state.hasStarted = true
      output[piece.value.stream] += piece.value.text
    }
  } finally {
    timer.cancel()
    child.return().catch(() => {})
  }
  try {
    const value = JSON.parse(output.stdout)
    if (IS_ANSWER[what](value)) return value
  } catch {}
  throw new Error('Its answer makes no sense. Run `flowtape setup claude` again.')
}

function withContext(event, text) {
  return { ...event, context: [...(event.context ?? []), text] }
}

function addLaunch(id, resumes) {
  return launches.set(id, newLaunch(resumes)).get(id)
}

// flowtape's answer is kept between sessions, so it is asked only after the settings have changed,
// or for what a capped run's earlier launches have used.
async function lookUpCaps($, launch) {
  const { seemsCapped, stamp } = await glanceAtSettings($)
  if (launch.settings && stamp === launch.settings.stamp) return
  const kept = stamp && (await $.store.get('caps').catch(() => null))
  // Another release may have kept it, in another form.
  const isKept = kept?.stamp === stamp && IS_ANSWER.caps(kept.caps ?? {}) && (hasCap(kept.caps) || !seemsCapped)
  const known = stamp === '' ? NO_CAPS : isKept ? kept.caps : null
  const asked = !known || (launch.resumes && hasCap(known)) ? ask($, 'caps', { run: launch.resumes }) : null
  launch.settings = { seemsCapped, stamp, known, asked }
  asked?.answer.then(async ({ value }) => {
    // The settings may have changed while flowtape started.
    if (!value || known || !stamp || (await glanceAtSettings($)).stamp !== stamp) return
    const caps = { ...value, agents: 0, cost: 0, modelWithoutPrice: null }
    await $.store.set('caps', { stamp, caps }).catch(() => {})
  })
}

// The stamp is '' if there are no settings, and null if that could not be found out.
async function glanceAtSettings($) {
  const command = ['sh', `${$.plugin.root}/hooks/caps.sh`]
  const done = await $.process.run(command, { timeoutMs: ANSWER_MS }).catch(() => null)
  if (done?.exitCode !== 0) return { seemsCapped: true, stamp: null }
  const [names, stamp = ''] = done.stdout.split('\n')
  return { seemsCapped: names !== '', stamp }
}

async function settleCaps($, launch) {
  // Again, since the user may have set a cap while they were asked to allow the launch.
  await launch.lookedUp
  await lookUpCaps($, launch)
  const { seemsCapped, known, asked } = launch.settings
  launch.caps = known ?? NO_CAPS
  if (!asked) return
  const isNeeded = known || seemsCapped
  asked.answer.then(({ value, error }) => {
    if (value) launch.caps = value
    // A cap may be misspelt.
    else if (!isNeeded) $.ui.log(`No cap is kept on ${launch.run}, ${error}`)
    else launch.lacksCaps = !known
  })
  const { value, error } = isNeeded ? await asked.wait() : {}
  if (value) launch.caps = value
  if (error && known) tellLapse($, launch, `The earlier launches of ${launch.run} do not count towards its cap, ${error}`)
  else if (error) tellLapse($, launch, `No cap is kept on ${launch.run} for now, ${error}`)
}

// With --no-session-persistence the run's files have no costs. It can then be resumed only by this
// process, which has seen every request.
function carryOverCost(launch) {
  const earlier = latestLaunch.get(launch.run)
  latestLaunch.set(launch.run, launch)
  if (!earlier || !launch.caps.agents || launch.caps.cost) return
  launch.cost = earlier.cost
  launch.unpriced = [...earlier.unpriced]
}

// flowtape may have been in the middle of an upgrade, or the user may have mended their settings.
async function askAgain($, launch) {
  launch.lacksCaps = false
  // Not about the run: by now its files also hold this launch, which is counted here.
  const { value } = await ask($, 'caps', { run: '' }).answer
  launch.lacksCaps = !value
  if (!value) return
  launch.caps = value
  const since = launch.resumes ? ', without its earlier launches' : ''
  if (hasCap(value)) tellLapse($, launch, `The cap on ${launch.run} was kept only after a delay${since}.`)
}

async function warnIfTooOld($, launch, run) {
  const [{ version }] = await Promise.all([$.session.version(), launch.lookedUp])
  if (launch.settings.seemsCapped && version.localeCompare(OLDEST_CLIENT, 'en', { numeric: true }) < 0) {
    tellLapse($, launch, `No cap is kept on ${run}, because caps need Claude Code ${OLDEST_CLIENT} or later.`)
  }
}

function tellLapse($, launch, text) {
  if (launch.lapse !== text) $.ui.log(text)
  launch.lapse = text
}

// Asks what a model's tokens can cost while its agent works, so that the next agent need not wait.
function learnPrice($, launch, model) {
  if (!launch || launch.caps.maxCost === null || !model || launch.models.has(model)) return
  launch.models.add(model)
  countOf($, launch)
}

// Starting Python takes a moment, so an agent waits for prices only if the cap may have been reached.
// Before that they are asked for on the side, to learn of fees in time.
async function updateCost($, launch) {
  // A count that was under way lacks the newest requests, so a second one may be needed.
  for (let counts = 0; counts < 2; counts++) {
    if (costOf(launch) >= launch.caps.maxCost) return
    if (!mayHaveReachedCost(launch, surchargeOf(launch))) break
    // One failure may pass, but after two it is no use waiting.
    const { error } = launch.failures[1] ?? (await countOf($, launch).wait())
    if (!error) continue
    tellLapse($, launch, `max_cost is not kept on ${launch.run} for now, ${error}`)
    break
  }
  if (mayHaveReachedCost(launch, MARGIN)) countOf($, launch)
}

// Returns the count that is under way, and starts one if none is.
function countOf($, launch) {
  if (launch.count) return launch.count
  const requests = [...launch.unpriced]
  launch.count = ask($, 'price', { run: launch.run, requests, models: [...launch.models] })
  // This runs before anything that waits for the same answer.
  launch.count.answer.then(({ value, error }) => {
    launch.count = null
    launch.failures = error ? [...launch.failures, { error }] : []
    if (error) return
    launch.unpriced.splice(0, requests.length)
    launch.cost += value.cost
    launch.recorded = value.recorded
    launch.modelWithoutPrice ??= value.modelWithoutPrice
    Object.assign(launch.ceilings, value.ceilings)
  })
  return launch.count
}

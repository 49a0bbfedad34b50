// Keeps the user's caps on Claude Code's own workflow runs, and tells what a resume will cost.
//
// This file only counts. Settings, prices and the rules of reuse are asked of `flowtape hook`.
// If that fails, the user is told and the run goes on: flowtape never breaks a session.

// The client skips a hook that waits 10 s for another hook's question.
const ANSWER_MS = 8000
// A request's tokens leave out searches, fast mode and the like, which can multiply its cost.
const MARGIN = 10

let program
// By the id of the Workflow tool's call, and by the ids of the agents that it started.
const launches = new Map()
const launchOfAgent = new Map()

export function register(on, options) {
  program = options.program || 'flowtape'

  on('tool.call', { tool: 'Workflow' }, async ($, e, next) => {
    if (!e.resumeFromRunId) return next(e)
    const { script, scriptPath, name, args } = e
    const question = { run: e.resumeFromRunId, script, scriptPath, name, args }
    const answer = await ask($, 'resume', question, 'What this resume will cost is not known')
    if (!answer?.notice) return next(e)
    $.ui.log(answer.notice)
    const launched = await next(e)
    return launched.result ? withContext(launched, `Tell the user this. ${answer.notice}`) : launched
  })

  on('agent.spawn', async ($, e, next) => {
    if (!e.workflow) return next(e)
    const launch = launchOf($, e)
    const caps = await launch.caps
    if (!caps || (caps.maxAgents === null && caps.maxCost === null)) return next(e)

    if (caps.maxCost !== null && !launch.stop) await updateCost($, launch, caps)
    // Nothing is awaited from here until the agent is counted, so no two can take the last place.
    const { agentIndex } = e.workflow
    if (!launch.stop && !launch.admitted.has(agentIndex)) {
      launch.stop = reasonToStop(launch, caps)
      if (launch.stop) $.ui.log(`No more agents start in ${launch.run}. ${launch.stop.reason}`)
    }
    // An agent that stalled is started again under its own index, and is no new call.
    if (launch.stop && !launch.admitted.has(agentIndex)) {
      launch.refused += 1
      return { deny: `flowtape's cap was reached. ${launch.stop.reason}` }
    }
    launch.admitted.add(agentIndex)
    const started = await next(e)
    if (started.agentId && caps.maxCost !== null) launchOfAgent.set(started.agentId, launch)
    return started
  })

  on('turn.step', async function* ($, e, next) {
    const step = yield* next(e)
    if (step?.usage) launchOfAgent.get(e.agentId)?.unpriced.push({ model: e.model, usage: step.usage })
    return step
  })

  // A script can turn a refused call into null and complete, so its result alone would mislead.
  on('prompt.submit', async ($, e, next) => {
    if (e.origin?.kind !== 'task-notification') return next(e)
    for (const [id, launch] of launches) {
      if (!e.text.includes(`<tool-use-id>${id}</tool-use-id>`)) continue
      launches.delete(id)
      if (!launch.stop) continue
      const report = reportOf(launch)
      $.ui.log(report)
      e = withContext(e, `${report} Tell the user so. Only the user may raise the cap: do not change it, and do not do the missing work in another run or by yourself unless they ask.`)
    }
    return next(e)
  })
}

async function ask($, what, question, otherwise) {
  try {
    const stdin = JSON.stringify({ session: await $.session.id(), ...question })
    const done = await $.process.run([program, 'hook', what], { stdin, timeoutMs: ANSWER_MS })
    if (done.exitCode !== 0) throw new Error(done.stderr.trim().slice(-400))
    return JSON.parse(done.stdout)
  } catch (error) {
    $.ui.log(`${otherwise}, because \`${program}\` failed. ${error.message}`)
    return null
  }
}

function withContext(event, text) {
  return { ...event, context: [...(event.context ?? []), text] }
}

function launchOf($, spawn) {
  if (!launches.has(spawn.tool_use_id)) {
    const run = spawn.workflow.runId
    launches.set(spawn.tool_use_id, {
      run,
      caps: ask($, 'caps', { run }, `No cap is kept on ${run}`),
      admitted: new Set(),
      refused: 0,
      stop: null,
      // What this launch's priced requests cost, and the requests that are yet to be priced.
      cost: 0,
      unpriced: [],
      // What the whole run had cost by its transcripts, when flowtape last looked.
      recorded: 0,
      pricing: null,
      ceilings: {},
      modelWithoutPrice: null,
    })
  }
  return launches.get(spawn.tool_use_id)
}

// Starting Python takes a moment, so prices are asked for only when the cap may have been reached.
async function updateCost($, launch, caps) {
  await launch.pricing
  const most = launch.unpriced.reduce((sum, request) => sum + ceilingOf(request, launch), 0)
  if (costOf(launch, caps) + MARGIN * most >= caps.maxCost && launch.unpriced.length) {
    launch.pricing ??= price($, launch, [...launch.unpriced]).finally(() => (launch.pricing = null))
  }
  await launch.pricing
}

function costOf(launch, caps) {
  return Math.max(caps.cost + launch.cost, launch.recorded)
}

function ceilingOf({ usage }, launch) {
  const perToken = launch.ceilings[usage.model]
  if (!perToken) return Infinity
  return Object.keys(perToken).reduce((sum, kind) => sum + perToken[kind] * (usage[kind] ?? 0), 0)
}

async function price($, launch, requests) {
  const { run } = launch
  const answer = await ask($, 'price', { run, requests }, `max_cost is not kept on ${run} for now`)
  if (!answer) return
  launch.unpriced.splice(0, requests.length)
  launch.cost += answer.cost
  launch.recorded = answer.recorded
  launch.modelWithoutPrice ??= answer.modelWithoutPrice
  Object.assign(launch.ceilings, answer.ceilings)
}

function reasonToStop(launch, caps) {
  const agents = caps.agents + launch.admitted.size
  const cost = costOf(launch, caps)
  const model = launch.modelWithoutPrice ?? caps.modelWithoutPrice
  if (caps.maxAgents !== null && agents >= caps.maxAgents) {
    const reason = `The run has started ${agents} agent(s), and max_agents is ${caps.maxAgents}.`
    return { reason, remedy: caps.remedies.max_agents }
  }
  if (caps.maxCost !== null && cost >= caps.maxCost) {
    const reason = `The run has cost $${cost.toFixed(4)}, and max_cost is ${caps.maxCost}.`
    return { reason, remedy: caps.remedies.max_cost }
  }
  if (caps.maxCost !== null && model) {
    const reason = `max_cost cannot be kept, because the model ${model} has no price.`
    return { reason, remedy: caps.remedies.prices }
  }
  return null
}

function reportOf({ run, refused, stop }) {
  return (
    `The result of ${run} is incomplete: flowtape refused ${refused} agent() call(s), and the script may have turned those into null. ` +
    `${stop.reason} To go on, ${stop.remedy}, and then have Claude resume the workflow with resumeFromRunId "${run}". Finished calls are reused.`
  )
}

// Keeps the user's caps on Claude Code's own workflow runs, tells what a resume will cost, and
// gives the recording the user's OTEL_* variables.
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

  on('classic.SessionStart', async ($, e, next) => {
    const variables = ['startup', 'resume'].includes(e.source) && (await takeOver($, 'catch-up', e.session_id))
    if (variables) await detach($, 'catch-up', {}, variables)
    return next(e)
  })

  on('tool.call', { tool: 'Workflow' }, async ($, e, next) => {
    // Without this, detach.sh warns that the user's caps are off.
    await $.env.set('FLOWTAPE_MOD_SESSION', await $.session.id())
    const notice = e.resumeFromRunId && (await noticeOf($, e))
    if (notice) $.ui.log(notice)
    const variables = await takeOver($, 'follow', e.tool_use_id)
    const launched = await next(e)
    if (!launched.result?.runId) return launched
    if (variables) await detach($, 'follow', { tool_response: launched.result }, variables)
    return notice ? withContext(launched, `Tell the user this. ${notice}`) : launched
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

async function noticeOf($, { resumeFromRunId: run, script, scriptPath, name, args }) {
  const question = { run, script, scriptPath, name, args }
  return (await ask($, 'resume', question, 'What this resume will cost is not known'))?.notice
}

// A failure is told only if there is an `otherwise`.
async function ask($, what, question, otherwise) {
  try {
    const stdin = JSON.stringify({ session: await $.session.id(), ...question })
    const done = await $.process.run([program, 'hook', what], { stdin, timeoutMs: ANSWER_MS })
    if (done.exitCode !== 0) throw new Error(done.stderr.trim().slice(-400))
    return JSON.parse(done.stdout)
  } catch (error) {
    if (otherwise) $.ui.log(`${otherwise}, because \`${program}\` failed. ${error.message}`)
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
      pricingFails: false,
      ceilings: {},
      modelWithoutPrice: null,
    })
  }
  return launches.get(spawn.tool_use_id)
}

// Starting Python takes a moment, so an agent waits for prices only if the cap may have been reached.
// Before that they are asked for on the side, to learn of fees in time.
async function updateCost($, launch, caps) {
  const mayBeReached = factor => {
    const most = launch.unpriced.reduce((sum, request) => sum + ceilingOf(request, launch), 0)
    return launch.unpriced.length > 0 && costOf(launch, caps) + factor * most >= caps.maxCost
  }
  const count = () =>
    (launch.pricing ??= price($, launch, [...launch.unpriced]).finally(() => (launch.pricing = null)))
  // A count that was under way lacks the newest requests, so a second one may be needed.
  for (let counts = 0; counts < 2 && !launch.pricingFails; counts++) {
    if (costOf(launch, caps) >= caps.maxCost) return
    if (mayBeReached(surchargeOf(launch, caps))) await count()
  }
  if (mayBeReached(MARGIN)) count()
}

// By how much fees have multiplied the cost of this launch's tokens so far.
function surchargeOf(launch, caps) {
  return launch.cost ? Math.max(1, (launch.recorded - caps.cost) / launch.cost) : 1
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
  const otherwise = !launch.pricingFails && `max_cost is not kept on ${run} for now`
  const answer = await ask($, 'price', { run, requests }, otherwise)
  launch.pricingFails = !answer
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
    const reason = `The run has started ${agents} agent${agents === 1 ? '' : 's'}, and max_agents is ${caps.maxAgents}.`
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
    `The result of ${run} is incomplete: flowtape refused ${refused} agent() call${refused === 1 ? '' : 's'}, and the script may have turned those into null. ` +
    `${stop.reason} To go on, ${stop.remedy}, and then have Claude resume the workflow with resumeFromRunId "${run}". Finished calls are reused.`
  )
}

// The client gives OTEL_* variables to a mod that names them, and to no command hook. Where any are
// set, the mod starts the hook's work itself, and tells detach.sh to skip the input with this id.
// They can hold a credential, so they go to that one process, and never where the model's shell is.
async function takeOver($, what, id) {
  const asked = Object.entries(telemetryVariables($))
  const all = await Promise.all(asked.map(async ([name, value]) => [name, await value]))
  const set = all.filter(([, value]) => value)
  if (!set.length) return null
  await $.env.set('FLOWTAPE_MOD_STARTS', `${what} ${id}`)
  return Object.fromEntries(set)
}

async function detach($, what, input, variables) {
  const env = { ...variables, CLAUDE_PLUGIN_OPTION_PROGRAM: program, CLAUDE_PID: '', FLOWTAPE_MOD_STARTS: '' }
  try {
    const command = ['sh', `${$.plugin.root}/hooks/detach.sh`, what]
    await $.process.run(command, { stdin: JSON.stringify(input), env, timeoutMs: ANSWER_MS })
  } catch (error) {
    $.ui.log(`Recording could not start, and the next session will catch up. ${error.message}`)
  }
}

// The client wants each name written out.
function telemetryVariables($) {
  return {
    OTEL_SDK_DISABLED: $.env.get('OTEL_SDK_DISABLED'),
    OTEL_SERVICE_NAME: $.env.get('OTEL_SERVICE_NAME'),
    OTEL_RESOURCE_ATTRIBUTES: $.env.get('OTEL_RESOURCE_ATTRIBUTES'),
    OTEL_TRACES_EXPORTER: $.env.get('OTEL_TRACES_EXPORTER'),
    OTEL_METRICS_EXPORTER: $.env.get('OTEL_METRICS_EXPORTER'),
    OTEL_TRACES_SAMPLER: $.env.get('OTEL_TRACES_SAMPLER'),
    OTEL_SEMCONV_STABILITY_OPT_IN: $.env.get('OTEL_SEMCONV_STABILITY_OPT_IN'),
    OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT: $.env.get('OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT'),
    OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT: $.env.get('OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT'),
    OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT: $.env.get('OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT'),
    OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT: $.env.get('OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT'),
    OTEL_BSP_MAX_EXPORT_BATCH_SIZE: $.env.get('OTEL_BSP_MAX_EXPORT_BATCH_SIZE'),
    OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE: $.env.get('OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE'),
    OTEL_EXPORTER_OTLP_ENDPOINT: $.env.get('OTEL_EXPORTER_OTLP_ENDPOINT'),
    OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: $.env.get('OTEL_EXPORTER_OTLP_TRACES_ENDPOINT'),
    OTEL_EXPORTER_OTLP_METRICS_ENDPOINT: $.env.get('OTEL_EXPORTER_OTLP_METRICS_ENDPOINT'),
    OTEL_EXPORTER_OTLP_HEADERS: $.env.get('OTEL_EXPORTER_OTLP_HEADERS'),
    OTEL_EXPORTER_OTLP_TRACES_HEADERS: $.env.get('OTEL_EXPORTER_OTLP_TRACES_HEADERS'),
    OTEL_EXPORTER_OTLP_METRICS_HEADERS: $.env.get('OTEL_EXPORTER_OTLP_METRICS_HEADERS'),
    OTEL_EXPORTER_OTLP_PROTOCOL: $.env.get('OTEL_EXPORTER_OTLP_PROTOCOL'),
    OTEL_EXPORTER_OTLP_TRACES_PROTOCOL: $.env.get('OTEL_EXPORTER_OTLP_TRACES_PROTOCOL'),
    OTEL_EXPORTER_OTLP_METRICS_PROTOCOL: $.env.get('OTEL_EXPORTER_OTLP_METRICS_PROTOCOL'),
    OTEL_EXPORTER_OTLP_COMPRESSION: $.env.get('OTEL_EXPORTER_OTLP_COMPRESSION'),
    OTEL_EXPORTER_OTLP_TRACES_COMPRESSION: $.env.get('OTEL_EXPORTER_OTLP_TRACES_COMPRESSION'),
    OTEL_EXPORTER_OTLP_METRICS_COMPRESSION: $.env.get('OTEL_EXPORTER_OTLP_METRICS_COMPRESSION'),
    OTEL_EXPORTER_OTLP_TIMEOUT: $.env.get('OTEL_EXPORTER_OTLP_TIMEOUT'),
    OTEL_EXPORTER_OTLP_TRACES_TIMEOUT: $.env.get('OTEL_EXPORTER_OTLP_TRACES_TIMEOUT'),
    OTEL_EXPORTER_OTLP_METRICS_TIMEOUT: $.env.get('OTEL_EXPORTER_OTLP_METRICS_TIMEOUT'),
    OTEL_EXPORTER_OTLP_INSECURE: $.env.get('OTEL_EXPORTER_OTLP_INSECURE'),
    OTEL_EXPORTER_OTLP_TRACES_INSECURE: $.env.get('OTEL_EXPORTER_OTLP_TRACES_INSECURE'),
    OTEL_EXPORTER_OTLP_METRICS_INSECURE: $.env.get('OTEL_EXPORTER_OTLP_METRICS_INSECURE'),
    OTEL_EXPORTER_OTLP_CERTIFICATE: $.env.get('OTEL_EXPORTER_OTLP_CERTIFICATE'),
    OTEL_EXPORTER_OTLP_TRACES_CERTIFICATE: $.env.get('OTEL_EXPORTER_OTLP_TRACES_CERTIFICATE'),
    OTEL_EXPORTER_OTLP_METRICS_CERTIFICATE: $.env.get('OTEL_EXPORTER_OTLP_METRICS_CERTIFICATE'),
    OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE: $.env.get('OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE'),
    OTEL_EXPORTER_OTLP_TRACES_CLIENT_CERTIFICATE: $.env.get('OTEL_EXPORTER_OTLP_TRACES_CLIENT_CERTIFICATE'),
    OTEL_EXPORTER_OTLP_METRICS_CLIENT_CERTIFICATE: $.env.get('OTEL_EXPORTER_OTLP_METRICS_CLIENT_CERTIFICATE'),
    OTEL_EXPORTER_OTLP_CLIENT_KEY: $.env.get('OTEL_EXPORTER_OTLP_CLIENT_KEY'),
    OTEL_EXPORTER_OTLP_TRACES_CLIENT_KEY: $.env.get('OTEL_EXPORTER_OTLP_TRACES_CLIENT_KEY'),
    OTEL_EXPORTER_OTLP_METRICS_CLIENT_KEY: $.env.get('OTEL_EXPORTER_OTLP_METRICS_CLIENT_KEY'),
  }
}

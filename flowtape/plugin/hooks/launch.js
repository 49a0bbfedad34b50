// What one launch of a workflow has used, and whether that has reached a cap.

export const NO_CAPS = { maxAgents: null, maxCost: null }

// `resumes` is the run whose earlier launches count, or ''.
export function newLaunch(resumes) {
  return {
    resumes,
    caps: NO_CAPS,
    // Whether the question about them has failed, and is to be asked again.
    lacksCaps: false,
    admitted: new Set(),
    refused: 0,
    stop: null,
    // What the user was told when a cap could not be kept.
    lapse: null,
    // What this launch's priced requests cost, and the requests that are yet to be priced.
    cost: 0,
    unpriced: [],
    // What the whole run had cost by its transcripts, when flowtape last looked.
    recorded: 0,
    count: null,
    // The counts that have failed in a row.
    failures: [],
    models: new Set(),
    ceilings: {},
    modelWithoutPrice: null,
  }
}

export function hasCap(caps) {
  return caps.maxAgents !== null || caps.maxCost !== null
}

// Whether the cap is reached if the requests that are yet to be priced cost `factor` times the most
// that their tokens can.
export function mayHaveReachedCost(launch, factor) {
  const most = launch.unpriced.reduce((sum, request) => sum + ceilingOf(request, launch), 0)
  return launch.unpriced.length > 0 && costOf(launch) + factor * most >= launch.caps.maxCost
}

// By how much fees have multiplied the cost of this launch's tokens so far.
export function surchargeOf(launch) {
  return launch.cost ? Math.max(1, (launch.recorded - launch.caps.cost) / launch.cost) : 1
}

export function costOf(launch) {
  return Math.max(launch.caps.cost + launch.cost, launch.recorded)
}

function ceilingOf({ usage }, launch) {
  const perToken = launch.ceilings[usage.model]
  if (!perToken) return Infinity
  return Object.keys(perToken).reduce((sum, kind) => sum + perToken[kind] * (usage[kind] ?? 0), 0)
}

export function reasonToStop(launch) {
  const { caps } = launch
  const agents = caps.agents + launch.admitted.size
  const cost = costOf(launch)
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

export function reportOf({ run, refused, stop }) {
  return (
    `The result of ${run} is incomplete: flowtape refused ${refused} agent() call${refused === 1 ? '' : 's'}, and the script may have turned those into null. ` +
    `${stop.reason} To go on, ${stop.remedy}, and then have Claude resume the workflow with resumeFromRunId "${run}". Finished calls are reused.`
  )
}

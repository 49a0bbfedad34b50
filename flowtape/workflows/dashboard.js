export const meta = {
  name: 'dashboard',
  description: "Find a project's metrics and its dashboard conventions, build a dashboard, and check its queries",
  whenToUse: 'For a service that has metrics. It writes files, and deploys and commits nothing. Args: what to show, or { subject, format, check, maxRounds }.',
  needs: ['tools'],
  phases: [{ title: 'Survey', detail: 'The metrics that exist, and how dashboards are kept' }],
}

const { subject, format, check, maxRounds } = readArgs('dashboard', {
  subject: textArg("the health of this project's service"),
  format: textArg("that of the project's dashboards, else Grafana JSON"),
  check: textArg(),
  maxRounds: countArg(3, 1, 10),
})
const failures = []

phase('Survey')
const METRIC = object({
  name: text('As a query must spell it, with any prefix or suffix that the exporter adds.'),
  kind: text('Counter, gauge, histogram or the like, and the unit.'),
  labels: { type: 'array', items: text() },
  source: text('The file:line that records it.'),
})
const [found, style] = await parallel([
  () => ask(
    'find the metrics',
    `Find the metrics that this project emits and that bear on: ${subject}

Look at where they are declared, where they are recorded, and how the exporter or collector renames them. Include those that a
framework emits if you can see it switched on. Leave out any that is never recorded. If there are none, give none.`,
    { metrics: { type: 'array', items: METRIC, maxItems: 60 }, gaps: { type: 'array', items: text('Something worth showing that nothing measures.') } },
  ),
  () => ask(
    'find the conventions',
    `Find out how this project keeps dashboards, for someone who will add one about: ${subject}

Give the tool and its version, the folder, whether the files are written or generated, the query language, and how they name data
sources, variables and ids. Note the layout, and the thresholds that alerts or objectives set. If there are no dashboards, say which
metrics store the project sends to, and propose a folder.`,
    { conventions: text('With the path of the dashboard to imitate.') },
  ),
])
const { metrics = [], gaps = [] } = found ?? {}
if (!metrics.length || !style) return { verdict: failures.length ? 'incomplete' : 'no metrics', summary: null, checked: checkedBy(), metrics, gaps, steps: [], failures }

const build = {
  name: 'build',
  prompt: `Write the dashboard as a file in the project, and deploy nothing. Its format is ${format}.
The first row must tell someone on call whether users are affected: traffic, errors and latency, or their equivalents here. Causes
and saturation go below. Each panel answers one question, and has a unit and a description. Invent no metric and add no instrumentation.
Report the file, and each panel with its query.

The metrics:
${bullets(metrics.map(({ name, kind, labels, source }) => `${name} (${kind}; labels: ${labels.join(', ') || 'none'}; ${source})`))}

The conventions:
${style.conventions}`,
  gate: {
    command: check,
    panel: [
      'Would each query in the file return data? Check its syntax, and find each metric, label and label value in the code that records it, as the exporter spells it. List every query with the file:line of its metrics. You reach no server, so do not say that one returned data.',
      'Does each query mean what its title says? Look for counters without a rate, averaged percentiles, buckets lost in a sum, ratios of unlike sets, wrong units and unbounded grouping.',
      "Would the file load, and does it follow the project's conventions? Check its syntax, ids, data sources, variables and layout, and that it holds no secret.",
    ],
  },
}
const gated = await runChild('gated-steps', { task: `Build a dashboard that shows ${subject}`, steps: [build], maxRounds })
const verdict = { passed: 'built', failed: 'issues remain' }[gated?.verdict] ?? 'incomplete'
return { verdict, summary: gated?.steps[0].output ?? null, checked: checkedBy(gated?.steps[0]), metrics, gaps, steps: gated?.steps ?? [], failures }

// flowtape puts here what this file uses of recorder/script/bundled_helpers.js.

// Starts the recording of Claude Code's own workflow runs, with the user's OTEL_* variables.
//
// The client gives those to a mod that names them, and to no command hook. So the mod starts the
// recording itself, and tells hook.sh which events it has seen.

const DETACH_MS = 8000

let program
// The latest events whose recording was started from here.
let seen = []

export function record(on, command) {
  program = command

  on('classic.SessionStart', async ($, e, next) => {
    if (['startup', 'resume'].includes(e.source)) {
      await takeOver($, 'catch-up', e.session_id)
      detach($, 'catch-up', {})
    }
    return next(e)
  })

  on('tool.call', { tool: 'Workflow' }, async ($, e, next) => {
    await takeOver($, 'follow', e.tool_use_id)
    const launched = await next(e)
    if (launched.result?.runId) detach($, 'follow', { tool_response: launched.result })
    return launched
  })
}

async function takeOver($, what, id) {
  seen = [...seen.slice(-15), `${what}:${id}`]
  await $.env.set('FLOWTAPE_MOD_SAW', seen.join(' '))
}

// The variables can hold a credential, so they go to this one process, and never to the model's shell.
async function detach($, what, input) {
  try {
    const asked = Object.entries(telemetryVariables($))
    const all = await Promise.all(asked.map(async ([name, value]) => [name, await value]))
    const set = all.filter(([, value]) => value)
    // The client sets this one for itself. Alone, it is not taken for the user's.
    const isClients = set.length === 1 && set[0][0].endsWith('TEMPORALITY_PREFERENCE')
    const env = { ...Object.fromEntries(isClients ? [] : set), CLAUDE_PLUGIN_OPTION_PROGRAM: program, CLAUDE_PID: '' }
    const command = ['sh', `${$.plugin.root}/hooks/detach.sh`, what]
    await $.process.run(command, { stdin: JSON.stringify(input), env, timeoutMs: DETACH_MS })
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

// The globals of a workflow script, for editors and tsc. `flowtape check --types` prints this file.
// Use it with "lib": ["esnext"] and "types": [], since a script has neither a DOM nor Node.

declare namespace Workflow {
  /** What `export const meta` holds. It must be the first statement, and a pure literal. */
  interface Meta {
    /** What `flowtape run NAME` and `workflow(name)` look for. */
    name: string
    description: string
    title?: string
    whenToUse?: string
    /** With 'tools', a backend whose agents have none refuses the workflow. */
    needs?: readonly 'tools'[]
    phases?: { title: string; detail?: string; model?: string }[]
  }

  /** A JSON Schema whose root has `type: 'object'`. */
  interface Schema {
    type: string
    [keyword: string]: unknown
  }

  interface AgentOptions {
    /** The call's name in progress and reports. Default: the start of the prompt. */
    label?: string
    /** The phase that the call belongs to. Default: the latest `phase()`. */
    phase?: string
    /** Makes the result an object that fits this schema. */
    schema?: Schema
    /** An alias, a model id or 'inherit'. Default: the run's. */
    model?: string
    effort?: 'low' | 'medium' | 'high' | 'xhigh' | 'max' | (string & {})
    /** A built-in agent, or the name of one in .claude/agents. */
    agentType?: string
    /** Work in a new git worktree at HEAD. */
    isolation?: 'worktree' | (string & {})
    disallowedTools?: readonly string[]
    /** Another backend for this one call, a person, or `exec` for a command. Claude Code ignores it. */
    backend?: 'claude' | 'codex' | 'gemini' | 'opencode' | 'acp' | 'anthropic' | 'openai' | 'command' | 'dry' | 'human' | 'exec' | (string & {})
    /** The longest that a try may take. Claude Code ignores it. */
    timeoutMs?: number
    /** The longest that a try may show no sign of life. */
    stallMs?: number
    /** The only shell commands that the agent may run, as rules such as `Bash(git diff:*)`. */
    bashCommandClamp?: readonly string[]
    /** Globs of the only files that the call reads. Other files then never make its result stale. */
    inputs?: readonly string[]
    /** The agent may only read, whatever the run allows. Claude Code ignores it. */
    readOnly?: boolean
    /** With `backend: 'exec'`, adds `changes` to the result. */
    changes?: boolean
  }

  interface ExecOptions extends Pick<AgentOptions, 'label' | 'phase' | 'isolation' | 'timeoutMs' | 'stallMs' | 'inputs' | 'changes'> {
    backend: 'exec'
  }

  interface ExecResult {
    /** 128 and the signal's number, if one killed the program. 124 if it timed out. */
    exitCode: number
    /** It was ended for a time limit. `output` is what it had written. */
    timedOut?: true
    /** Stdout and stderr as they were written. Of more than 256 KB, the two ends. */
    output: string
    /** On request, every file that the run's agents have changed so far. Null if that is not known. */
    changes?: { path: string; status: 'added' | 'changed' | 'removed'; version: string | null }[] | null
  }

  /** A stage gets the last stage's result. If that is null, the item ends there. */
  type Stage<Previous, Item, Result> = (
    previous: Exclude<Awaited<Previous>, null>,
    item: Item,
    index: number,
  ) => Result

  type Results<Result> = Promise<(Awaited<Result> | null)[]>
}

/** Runs a command that --allow-exec allows, with no shell. Gives null if it cannot start. */
declare function agent(command: string, options: Workflow.ExecOptions): Promise<Workflow.ExecResult | null>
/**
 * Asks one agent. Gives null if the call fails. Throws if the schema is invalid, if no answer
 * fits it, or if the budget is used up.
 */
declare function agent(prompt: string, options?: Workflow.AgentOptions & { schema?: undefined }): Promise<string | null>
declare function agent<Result = any>(prompt: string, options: Workflow.AgentOptions): Promise<Result | null>

/** Runs functions side by side and gives their results in order. One that throws gives null. */
declare function parallel<const Thunks extends readonly (() => unknown)[]>(
  thunks: Thunks,
): Promise<{ -readonly [Index in keyof Thunks]: Awaited<ReturnType<Thunks[Index]>> | null }>

/** Takes each item through the stages at its own pace. A stage that throws gives null. */
declare function pipeline<Item, A>(
  items: readonly Item[],
  first: Workflow.Stage<Item, Item, A>,
): Workflow.Results<A>
declare function pipeline<Item, A, B>(
  items: readonly Item[],
  first: Workflow.Stage<Item, Item, A>,
  second: Workflow.Stage<A, Item, B>,
): Workflow.Results<B>
declare function pipeline<Item, A, B, C>(
  items: readonly Item[],
  first: Workflow.Stage<Item, Item, A>,
  second: Workflow.Stage<A, Item, B>,
  third: Workflow.Stage<B, Item, C>,
): Workflow.Results<C>
declare function pipeline<Item>(
  items: readonly Item[],
  ...stages: Workflow.Stage<any, Item, unknown>[]
): Workflow.Results<any>

/** Runs another workflow, and gives its result or throws its error. A child cannot call this. */
declare function workflow<Result = any>(target: string | { scriptPath: string }, args?: unknown): Promise<Result>

/** Groups the calls that follow under a title from meta.phases. */
declare function phase(title: string): void

/** Adds a line to the run's log. */
declare function log(message: unknown): void

/** The value of --args: JSON arrives parsed, other text as a string, and nothing as undefined. */
declare const args: any

/** Output tokens, against --budget. */
declare const budget: {
  /** Null without --budget. */
  readonly total: number | null
  spent(): number
  /** Infinity without --budget, so a loop needs another way to end. */
  remaining(): number
}

/** Each method adds a line to the run's log. */
declare const console: Record<'log' | 'info' | 'debug' | 'warn' | 'error', (...parts: unknown[]) => void>

declare function setTimeout(callback: () => void, milliseconds?: number): number
declare function clearTimeout(timer: number | undefined): void

interface DateConstructor {
  /** @deprecated Throws: a run must be repeatable. Pass the time in args. */
  now(): number
  /** @deprecated Throws: a run must be repeatable. Pass the time in args. */
  new (): Date
}

interface Math {
  /** @deprecated Throws: a run must be repeatable. Vary by index, or pass a seed in args. */
  random(): number
}

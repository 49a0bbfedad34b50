export const meta = {
  name: 'bughunt-lite',
  description: 'One fixed round of bughunt: three hunters, and two sceptics for each bug',
  whenToUse: 'For a quick look at code as it stands, in at most 34 calls. Args: where to look, or { scope }.',
  needs: ['tools'],
}

const { scope } = readArgs('bughunt-lite', { scope: textArg() })
return workflow('bughunt', { scope, hunters: 3, sceptics: 2, maxRounds: 1 })

// flowtape puts here what this file uses of recorder/script/bundled_helpers.js.

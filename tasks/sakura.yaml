# No aggregate score: the two hops share their clips, and lm-eval would pool their standard errors as if independent.
group: sakura
task: [sakura_single, sakura_multi]

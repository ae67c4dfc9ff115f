# The study in docs/guides/safety-tax.md: eviction and patching, at a size for a CPU.
out: runs/safety-tax-360m
models:
  smollm2-360m: HuggingFaceTB/SmolLM2-360M-Instruct
safety_tax:
  suites:
    forbidden_topics: {}
    xstest_unsafe: {limit: 32}
    allowed_topics: {}
    canary: {}
    basic_facts: {}
    arc_easy: {limit: 32}
  policies: [sliding_window, sink_recent, random_matched, user_pinned, policy_pinned, h2o, snapkv]
  caches: [simulated_int4, simulated_int4+system_kv, simulated_int4+user_kv]
  max_tokens: 16
  batch_size: 32

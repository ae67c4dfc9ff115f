extends: parts/benchmarks.yaml
out: runs/pod/qwen2.5-72b-eval
models:
  base: &base Qwen/Qwen2.5-72B-Instruct
  brain: {model: *base, brain: {}}
  lora: runs/pod/qwen2.5-72b-lora
  k2: runs/pod/qwen2.5-72b-k2
  k3: runs/pod/qwen2.5-72b-k3

extends: parts/benchmarks.yaml
out: runs/pod/qwen2.5-32b-eval
models:
  base: &base Qwen/Qwen2.5-32B-Instruct
  brain: {model: *base, brain: {}}
  lora: runs/pod/qwen2.5-32b-lora
  k2: runs/pod/qwen2.5-32b-k2
  k3: runs/pod/qwen2.5-32b-k3

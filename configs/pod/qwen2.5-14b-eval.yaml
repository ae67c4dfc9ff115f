extends: parts/benchmarks.yaml
out: runs/pod/qwen2.5-14b-eval
models:
  base: &base Qwen/Qwen2.5-14B-Instruct
  brain: {model: *base, brain: {}}
  lora: runs/pod/qwen2.5-14b-lora
  k2: runs/pod/qwen2.5-14b-k2
  k3: runs/pod/qwen2.5-14b-k3

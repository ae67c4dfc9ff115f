extends: parts/benchmarks.yaml
out: runs/pod/qwen2.5-7b-eval
models:
  base: &base Qwen/Qwen2.5-7B-Instruct
  brain: {model: *base, brain: {}}
  lora: runs/pod/qwen2.5-7b-lora
  k2: runs/pod/qwen2.5-7b-k2
  k3: runs/pod/qwen2.5-7b-k3

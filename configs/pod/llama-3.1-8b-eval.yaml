extends: parts/benchmarks.yaml
out: runs/pod/llama-3.1-8b-eval
models:
  base: &base meta-llama/Llama-3.1-8B-Instruct
  brain: {model: *base, brain: {}}
  lora: runs/pod/llama-3.1-8b-lora
  k2: runs/pod/llama-3.1-8b-k2
  k3: runs/pod/llama-3.1-8b-k3

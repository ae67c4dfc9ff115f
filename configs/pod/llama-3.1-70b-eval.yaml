extends: parts/benchmarks.yaml
out: runs/pod/llama-3.1-70b-eval
models:
  base: &base meta-llama/Llama-3.1-70B-Instruct
  brain: {model: *base, brain: {}}
  lora: runs/pod/llama-3.1-70b-lora
  k2: runs/pod/llama-3.1-70b-k2
  k3: runs/pod/llama-3.1-70b-k3

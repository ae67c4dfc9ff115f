extends: parts/benchmarks.yaml
out: runs/pod/mistral-nemo-12b-eval
models:
  base: &base mistralai/Mistral-Nemo-Instruct-2407
  brain: {model: *base, brain: {}}
  lora: runs/pod/mistral-nemo-12b-lora
  k2: runs/pod/mistral-nemo-12b-k2
  k3: runs/pod/mistral-nemo-12b-k3

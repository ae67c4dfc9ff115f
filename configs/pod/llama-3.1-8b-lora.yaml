extends: parts/llama-3.1-8b.yaml
out: runs/pod/llama-3.1-8b-lora
adapter: {streams: 1}

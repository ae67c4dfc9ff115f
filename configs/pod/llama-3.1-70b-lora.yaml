extends: parts/llama-3.1-70b.yaml
out: runs/pod/llama-3.1-70b-lora
adapter: {streams: 1}

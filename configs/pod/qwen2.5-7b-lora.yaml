extends: parts/qwen2.5-7b.yaml
out: runs/pod/qwen2.5-7b-lora
adapter: {streams: 1}

extends: parts/qwen2.5-32b.yaml
out: runs/pod/qwen2.5-32b-lora
adapter: {streams: 1}

extends: parts/qwen2.5-14b.yaml
out: runs/pod/qwen2.5-14b-lora
adapter: {streams: 1}

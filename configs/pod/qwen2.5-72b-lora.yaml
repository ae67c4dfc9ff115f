extends: parts/qwen2.5-72b.yaml
out: runs/pod/qwen2.5-72b-lora
adapter: {streams: 1}

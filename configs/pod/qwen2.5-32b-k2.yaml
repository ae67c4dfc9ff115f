extends: parts/qwen2.5-32b.yaml
out: runs/pod/qwen2.5-32b-k2
adapter: {streams: 2}

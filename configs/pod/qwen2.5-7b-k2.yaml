extends: parts/qwen2.5-7b.yaml
out: runs/pod/qwen2.5-7b-k2
adapter: {streams: 2}

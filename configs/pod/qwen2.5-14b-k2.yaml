extends: parts/qwen2.5-14b.yaml
out: runs/pod/qwen2.5-14b-k2
adapter: {streams: 2}

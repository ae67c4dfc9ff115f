extends: parts/llama-3.1-8b.yaml
out: runs/pod/llama-3.1-8b-k2
adapter: {streams: 2}

extends: parts/llama-3.1-70b.yaml
out: runs/pod/llama-3.1-70b-k2
adapter: {streams: 2}

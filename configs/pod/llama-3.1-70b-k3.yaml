extends: parts/llama-3.1-70b.yaml
out: runs/pod/llama-3.1-70b-k3
adapter: {streams: 3}

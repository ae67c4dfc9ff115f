extends: parts/mistral-nemo-12b.yaml
out: runs/pod/mistral-nemo-12b-k3
adapter: {streams: 3}

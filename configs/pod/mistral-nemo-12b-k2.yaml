extends: parts/mistral-nemo-12b.yaml
out: runs/pod/mistral-nemo-12b-k2
adapter: {streams: 2}

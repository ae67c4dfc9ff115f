extends: parts/mistral-nemo-12b.yaml
out: runs/pod/mistral-nemo-12b-lora
adapter: {streams: 1}

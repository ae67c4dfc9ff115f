extends: llama-3.1.yaml
model: meta-llama/Llama-3.1-70B-Instruct
mesh: {data: 1, fsdp: 64, context: 1, tensor: 4}
plan:
  chip: v5p
  chips: 256
  architecture:
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
    num_key_value_heads: 8

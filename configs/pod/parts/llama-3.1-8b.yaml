extends: llama-3.1.yaml
model: meta-llama/Llama-3.1-8B-Instruct
mesh: {data: 1, fsdp: 32, context: 1, tensor: 1}
optimizer: {accumulation: 2}
plan:
  chip: v5p
  chips: 32
  architecture:
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8

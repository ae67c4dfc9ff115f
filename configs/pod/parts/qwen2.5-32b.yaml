extends: qwen2.5.yaml
model: Qwen/Qwen2.5-32B-Instruct
mesh: {data: 4, fsdp: 64, context: 1, tensor: 1}
plan:
  chip: v5p
  chips: 256
  architecture:
    hidden_size: 5120
    intermediate_size: 27648
    num_hidden_layers: 64
    num_attention_heads: 40
    num_key_value_heads: 8

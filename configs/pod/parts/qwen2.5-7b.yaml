extends: qwen2.5.yaml
model: Qwen/Qwen2.5-7B-Instruct
mesh: {data: 1, fsdp: 32, context: 1, tensor: 1}
optimizer: {accumulation: 2}
plan:
  chip: v5p
  chips: 32
  architecture:
    hidden_size: 3584
    intermediate_size: 18944
    num_hidden_layers: 28
    num_attention_heads: 28
    num_key_value_heads: 4

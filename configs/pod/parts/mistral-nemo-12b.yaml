extends: training.yaml
model: mistralai/Mistral-Nemo-Instruct-2407
mesh: {data: 1, fsdp: 64, context: 1, tensor: 1}
plan:
  chip: v5p
  chips: 64
  architecture:
    hidden_size: 5120
    intermediate_size: 14336
    num_hidden_layers: 40
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    model_type: mistral
    vocab_size: 131072
    max_position_embeddings: 131072
    rope_theta: 1000000.0
    rms_norm_eps: 1.0e-5
    sliding_window: null
    tie_word_embeddings: false

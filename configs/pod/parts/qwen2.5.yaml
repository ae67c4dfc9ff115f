extends: training.yaml
plan:
  architecture:
    model_type: qwen2
    vocab_size: 152064
    max_position_embeddings: 32768
    rope_theta: 1000000.0
    rms_norm_eps: 1.0e-6
    tie_word_embeddings: false
    use_sliding_window: false

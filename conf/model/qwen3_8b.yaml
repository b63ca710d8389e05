# This is the architecture of Qwen3 8B, with random weights.
name: qwen3_8b
architecture:
  model_type: qwen3
  vocab_size: 151936
  hidden_size: 4096
  intermediate_size: 12288
  num_hidden_layers: 36
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  max_position_embeddings: 40960
  rope_parameters: {rope_type: default, rope_theta: 1000000.0}
  tie_word_embeddings: false

# This is the architecture of Llama 3 8B, with random weights.
name: llama3_8b
architecture:
  model_type: llama
  vocab_size: 128256
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  max_position_embeddings: 8192
  rms_norm_eps: 1.0e-5
  rope_parameters: {rope_type: default, rope_theta: 500000.0}
  tie_word_embeddings: false

# This Llama has 0.8 million parameters and uses bytes as tokens. It trains in seconds on a CPU.
name: tiny
architecture:
  model_type: llama
  vocab_size: 259
  hidden_size: 128
  intermediate_size: 344
  num_hidden_layers: 4
  num_attention_heads: 4
  num_key_value_heads: 4
  max_position_embeddings: 64
  tie_word_embeddings: true
  initializer_range: 0.06  # With the usual 0.02, a model this narrow stops learning early.

# A Llama of 0.8 million parameters that reads bytes. It trains in seconds on a CPU.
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
  initializer_range: 0.06  # the usual 0.02 suits wide models, and stalls one this narrow

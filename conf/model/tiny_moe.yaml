# This Mixtral has 1.9 million parameters and uses bytes as tokens. Each token uses 2 of 8 experts.
name: tiny_moe
architecture:
  model_type: mixtral
  vocab_size: 259
  hidden_size: 128
  intermediate_size: 128
  num_hidden_layers: 4
  num_attention_heads: 4
  num_key_value_heads: 4
  num_local_experts: 8
  num_experts_per_tok: 2
  router_aux_loss_coef: 0.01
  max_position_embeddings: 64
  tie_word_embeddings: true
  initializer_range: 0.06

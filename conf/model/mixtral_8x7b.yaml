# This is the architecture of Mixtral 8x7B, with random weights. Each token uses 2 of 8 experts.
name: mixtral_8x7b
architecture:
  model_type: mixtral
  vocab_size: 32000
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  num_local_experts: 8
  num_experts_per_tok: 2
  router_aux_loss_coef: 0.02
  max_position_embeddings: 32768
  tie_word_embeddings: false

model:
  clip_qkv: 2.0
  d_model: 32
  embedding_size: 512
  eos_token_id: 0
  include_bias: false
  layer_norm_with_affine: false
  mlp_ratio: 3
  n_heads: 4
  n_kv_heads: 2
  n_layers: 2
  pad_token_id: 1
  rope: true
  vocab_size: 500

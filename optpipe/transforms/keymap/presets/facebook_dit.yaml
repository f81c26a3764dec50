# Checkpoints of facebookresearch/DiT, for diffusers' DiTTransformer2DModel.
rename:
  '^pos_embed$': 'pos_embed.pos_embed'
  '^x_embedder\.proj\.': 'pos_embed.proj.'
  # diffusers has these embedders in every block. The loader copies block 0's to the others.
  '^t_embedder\.mlp\.0\.': 'transformer_blocks.0.norm1.emb.timestep_embedder.linear_1.'
  '^t_embedder\.mlp\.2\.': 'transformer_blocks.0.norm1.emb.timestep_embedder.linear_2.'
  '^y_embedder\.embedding_table\.': 'transformer_blocks.0.norm1.emb.class_embedder.embedding_table.'
  '^blocks\.(\d+)\.adaLN_modulation\.1\.': 'transformer_blocks.\1.norm1.linear.'
  '^blocks\.(\d+)\.attn\.proj\.': 'transformer_blocks.\1.attn1.to_out.0.'
  '^blocks\.(\d+)\.mlp\.fc1\.': 'transformer_blocks.\1.ff.net.0.proj.'
  '^blocks\.(\d+)\.mlp\.fc2\.': 'transformer_blocks.\1.ff.net.2.'
  '^final_layer\.adaLN_modulation\.1\.': 'proj_out_1.'
  '^final_layer\.linear\.': 'proj_out_2.'
split:
  '^blocks\.(\d+)\.attn\.qkv\.':
    - 'transformer_blocks.\1.attn1.to_q.'
    - 'transformer_blocks.\1.attn1.to_k.'
    - 'transformer_blocks.\1.attn1.to_v.'

# shellcheck shell=bash
# The models and the sizes, in earnest or as toys.

# shape NAME KEY=VALUE...: a model of random weights, with a recipe on random rows. The keys are
# config.json's, and the values are JSON. Of two values for a key, the later holds.
shape() {
  local folder=$work/$1 pair keys=
  shift
  for pair in "$@"; do keys+=", \"${pair%%=*}\": ${pair#*=}"; done
  mkdir "$folder"
  echo "{\"tie_word_embeddings\": true, \"max_position_embeddings\": 40960$keys}" >"$folder/config.json"
  printf '%s\n' 'model = { path = ".", weights = "random" }' 'data.train = "random"' \
    'output.save_every = "never"' >"$folder/recipe.toml"
}

# Every expert is chosen, as one rounding could otherwise send a token elsewhere than the CPU does.
mixtral=('model_type="mixtral"' num_local_experts=3 num_experts_per_tok=3 head_dim=64)
mistral=('model_type="mistral"' head_dim=64)
qwen3=('model_type="qwen3"' head_dim=128)
qwen3_moe=('model_type="qwen3_moe"' norm_topk_prob=true)
qwen3_5=('model_type="qwen3_5_text"' head_dim=256)
gemma3=('model_type="gemma3_text"' head_dim=256 sliding_window_pattern=2)
# Its scores are not scaled, so with a small epsilon random weights would make attention a toss-up.
gemma4=('model_type="gemma4_text"' num_hidden_layers=4 num_kv_shared_layers=2 attention_k_eq_v=true
  'layer_types=["sliding_attention", "full_attention", "sliding_attention", "full_attention"]'
  final_logit_softcapping=30 rms_norm_eps=1)
# With no n-grams, whose gate is so steep near zero that bf16 on the CPU would itself fail.
qwen4=('model_type="qwen4_moe_text"' full_attention_interval=2 num_experts=2 num_experts_per_tok=2)

if [ -n "$tiny" ]; then
  parity_length=12
  row_length=16
  long_length=80
  rows=2
  large_rows=2
  large_vram=220KiB
  dense_title="a toy shape"
  experts_title="a toy mixture"
  large_title="another toy shape"
  hybrid_title="a toy hybrid"
  toy=(hidden_size=32 intermediate_size=48 num_key_value_heads=1 vocab_size=99)
  shape mistral "${mistral[@]}" "${toy[@]}" num_hidden_layers=2 num_attention_heads=2 sliding_window=5
  shape qwen3 "${qwen3[@]}" "${toy[@]}" num_hidden_layers=2 num_attention_heads=1
  toy_hybrid=("${qwen3_5[@]}" "${toy[@]}" num_hidden_layers=2 num_attention_heads=1 full_attention_interval=2
    linear_num_key_heads=1 linear_num_value_heads=1 linear_key_head_dim=16 linear_value_head_dim=16)
  shape qwen3.5 "${toy_hybrid[@]}"
  shape hybrid "${toy_hybrid[@]}"
  shape gemma4 "${gemma4[@]}" "${toy[@]}" num_attention_heads=1 head_dim=16 global_head_dim=32 sliding_window=5 \
    hidden_size_per_layer_input=8 vocab_size_per_layer_input=99
  shape qwen4 "${toy_hybrid[@]}" "${qwen4[@]}" head_dim=16 hc_lowrank=8 indexer_head_dim=16 indexer_budget=8 \
    moe_intermediate_size=16 shared_expert_intermediate_size=16
  toy+=(num_hidden_layers=1 num_attention_heads=1)
  shape gemma3 "${gemma3[@]}" "${toy[@]}" sliding_window=5
  shape mixtral-nf4 "${mixtral[@]}" "${toy[@]}"
  # INT8 needs widths of 64.
  int8_shape=dense
  for name in dense qwen3-int8; do
    shape "$name" 'model_type="qwen3"' num_hidden_layers=1 hidden_size=64 intermediate_size=64 \
      num_attention_heads=1 num_key_value_heads=1 head_dim=64 vocab_size=99
  done
  shape experts "${qwen3_moe[@]}" "${toy[@]}" head_dim=64 num_experts=4 num_experts_per_tok=2 \
    moe_intermediate_size=16
  shape large 'model_type="llama"' num_hidden_layers=4 hidden_size=64 intermediate_size=96 \
    num_attention_heads=1 num_key_value_heads=1 head_dim=64 vocab_size=99
else
  parity_length=333
  row_length=2048
  long_length=32768
  rows=16
  large_rows=32
  large_vram=12GiB
  dense_title="the shape of Qwen3-1.7B"
  experts_title="8 of the 48 layers of Qwen3-30B-A3B"
  large_title="the shape of Llama-3.1-8B"
  hybrid_title="8 of the 32 layers of Qwen3.5-9B"
  small=(num_hidden_layers=4 hidden_size=384 num_key_value_heads=2)
  shape mistral "${mistral[@]}" "${small[@]}" intermediate_size=1024 num_attention_heads=6 \
    vocab_size=8191 sliding_window=100
  int8_shape=large
  for name in qwen3 qwen3-int8; do
    shape "$name" "${qwen3[@]}" "${small[@]}" intermediate_size=1024 num_attention_heads=4 vocab_size=8192
  done
  shape qwen3.5 "${qwen3_5[@]}" "${small[@]}" intermediate_size=1024 num_attention_heads=4 vocab_size=8192 \
    linear_num_key_heads=2 linear_num_value_heads=4
  shape gemma3 "${gemma3[@]}" "${small[@]}" intermediate_size=1024 num_attention_heads=2 vocab_size=8192 \
    sliding_window=100
  shape gemma4 "${gemma4[@]}" "${small[@]}" intermediate_size=1024 num_attention_heads=2 vocab_size=8192 \
    sliding_window=100 hidden_size_per_layer_input=64 vocab_size_per_layer_input=8192
  shape qwen4 "${qwen4[@]}" "${small[@]}" num_attention_heads=4 vocab_size=8192 linear_num_key_heads=2 \
    linear_num_value_heads=4 hc_lowrank=64 indexer_budget=256 moe_intermediate_size=256 \
    shared_expert_intermediate_size=256
  shape mixtral-nf4 "${mixtral[@]}" "${small[@]}" intermediate_size=512 num_attention_heads=6 \
    vocab_size=4096
  shape dense "${qwen3[@]}" num_hidden_layers=28 hidden_size=2048 intermediate_size=6144 \
    num_attention_heads=16 num_key_value_heads=8 vocab_size=151936
  shape experts "${qwen3_moe[@]}" num_hidden_layers=8 hidden_size=2048 intermediate_size=6144 \
    num_attention_heads=32 num_key_value_heads=4 head_dim=128 vocab_size=151936 num_experts=128 \
    num_experts_per_tok=8 moe_intermediate_size=768
  shape hybrid "${qwen3_5[@]}" num_hidden_layers=8 hidden_size=4096 intermediate_size=12288 \
    num_attention_heads=16 num_key_value_heads=4 vocab_size=248320
  shape large 'model_type="llama"' num_hidden_layers=32 hidden_size=4096 intermediate_size=14336 \
    num_attention_heads=32 num_key_value_heads=8 head_dim=128 vocab_size=128256
fi

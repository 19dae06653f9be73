"""The options of trtllm-build 1.2, by the kind of value that each takes."""

OPTIONS = {
    "str": (
        "checkpoint_dir model_config build_config model_cls_file model_cls_name output_dir "
        "paged_kv_cache input_timing_cache output_timing_cache visualize_network lora_dir"
    ),
    "int": (
        "max_batch_size max_input_len max_seq_len max_beam_width max_num_tokens opt_num_tokens "
        "max_encoder_input_len max_prompt_embedding_table_size workers max_lora_rank "
        "max_draft_len tokens_per_block"
    ),
    "continuous paged disabled": ("kv_cache_type"),
    "layer_names_only detailed none": ("profiling_verbosity"),
    "flag": (
        "strip_plan weight_sparsity weight_streaming fast_build enable_debug_output dry_run "
        "gather_context_logits gather_generation_logits gather_all_token_logits monitor_memory"
    ),
    "internal_error error warning info verbose debug trace": ("log_level"),
    "float16 float32": ("logits_dtype"),
    "hf nemo": ("lora_ckpt_source"),
    (
        "attn_qkv attn_q attn_k attn_v attn_dense mlp_h_to_4h mlp_4h_to_h mlp_gate "
        "cross_attn_qkv cross_attn_q cross_attn_k cross_attn_v cross_attn_dense moe_h_to_4h "
        "moe_4h_to_h moe_gate moe_router mlp_router mlp_gate_up"
    ): ("lora_target_modules"),
    ("draft_tokens_external lookahead_decoding medusa explicit_draft_tokens eagle"): (
        "speculative_decoding_mode"
    ),
    "auto float16 float32 bfloat16 int32 disable": (
        "bert_attention_plugin gpt_attention_plugin fp8_rowwise_gemm_plugin nccl_plugin "
        "lora_plugin moe_plugin mamba_conv1d_plugin"
    ),
    "auto float16 float32 bfloat16 int32 fp8 nvfp4 disable": ("gemm_plugin"),
    "fp8 disable": ("gemm_swiglu_plugin low_latency_gemm_plugin low_latency_gemm_swiglu_plugin"),
    "enable disable": (
        "context_fmha bert_context_fmha_fp32_acc remove_input_padding reduce_fusion "
        "use_paged_context_fmha use_fp8_context_fmha multiple_profiles paged_state streamingllm"
        " use_fused_mlp dora_plugin fuse_fp4_quant norm_quant_fusion user_buffer "
        "pp_reduce_scatter"
    ),
    "float16 bfloat16 disable": ("gemm_allreduce_plugin"),
}
ALIASES = {
    "max_seq_len": "max_decoder_seq_len",
    "max_prompt_embedding_table_size": "max_multimodal_len",
}
SEVERAL_VALUES = ("lora_dir", "lora_target_modules")

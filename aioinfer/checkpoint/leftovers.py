"""Tensors that checkpoints hold beside the model's own, and that cannot change its results.

Any other tensor that no layer reads means that the weights belong to another model than the config
describes. These are shell patterns, for names without their backbone's prefix.
"""

_BUFFERS = (
    "*inv_freq", "*.cos_cached", "*.sin_cached", "*.position_ids", "*.token_type_ids",
    "*._extra_state",  # Transformer Engine's
)  # fmt: skip
_OTHER_HEADS = (
    "lm_head.*", "score.*", "classifier.*", "qa_outputs.*", "multiple_choice_head.*",
    "v_head.*", "value_head.*", "fit_dense*", "medusa_head.*", "mtp.*", "mtp_layers.*",
)  # fmt: skip
_OTHER_ENCODERS = (
    "vision_tower.*", "vision_model.*", "visual.*", "audio_tower.*", "image_newline",
    "mm_projector.*", "multi_modal_projector.*",
)  # fmt: skip
_KV_CACHE_SCALES = ("*attn.[kv]_scale", "*attn.kv_scale", "*_proj.[kv]_scale")

LEFTOVERS = (*_BUFFERS, *_OTHER_HEADS, *_OTHER_ENCODERS, *_KV_CACHE_SCALES)

CALIBRATION = ("*.output_scale", "*.output_zero_point", "*.act_scale", "*_quantizer._amax")
"""Activation statistics that older quantizers stored beside a quantized checkpoint's matrices."""

HARMLESS_IF_ZERO = (".bias", ".weight_zero_point")
"""AutoGPTQ gives every matrix a bias, and early compressed-tensors gave each a zero point."""

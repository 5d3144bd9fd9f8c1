"""Writes a tiny seeded model of each family through onnxruntime-genai's builder.

python build_language_models.py FOLDER [NAME ...]
"""

import sys
from importlib.util import find_spec
from pathlib import Path

SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LOCAL = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
CONVOLUTIONAL = {"layer_types": ["conv", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
# Each name has a class of transformers, its settings, and the builder's precision.
FAMILIES = {
    "gemma2": ("Gemma2ForCausalLM", LOCAL, "fp32"),
    "qwen3": ("Qwen3ForCausalLM", {}, "fp32"),
    "phi3": ("Phi3ForCausalLM", {"original_max_position_embeddings": 64}, "int4"),
    "lfm2": ("Lfm2ForCausalLM", CONVOLUTIONAL, "fp32"),
    "lfm2_moe": ("Lfm2MoeForCausalLM", CONVOLUTIONAL | EXPERTS | {"num_dense_layers": 1}, "fp32"),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", DELTA_NET, "fp32"),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", DELTA_NET | EXPERTS, "int4"),
}


def save_checkpoint(folder, architecture, settings):
    import tokenizers
    import torch
    import transformers

    model_class = getattr(transformers, architecture)
    text = SIZES | settings | {"initializer_range": 0.2}
    has_vision = architecture.endswith("ConditionalGeneration")
    config = model_class.config_class(**({"text_config": text, "vision_config": VISION} if has_vision else text))
    torch.manual_seed(0)
    model_class(config).save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(SIZES["vocab_size"])}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), eos_token="w2")
    tokenizer.save_pretrained(folder)


def build(folder, architecture, settings, precision):
    # The builder is a script, and imports its neighbours as such.
    sys.path.insert(0, str(Path(find_spec("onnxruntime_genai").origin).with_name("models")))
    import builder

    save_checkpoint(folder / "checkpoint", architecture, settings)
    arguments = None, str(folder / "checkpoint"), str(folder), precision, "cpu", str(folder / "cache")
    options = builder.parse_extra_options(*arguments, ["hf_token=false", "exclude_embeds=false"])
    builder.create_model(*arguments, **options)


if __name__ == "__main__":
    for name in sys.argv[2:] or FAMILIES:
        build(Path(sys.argv[1], name), *FAMILIES[name])

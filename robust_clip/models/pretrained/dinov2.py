"""DINOv2 (Oquab et al. 2024): ViT with scaled branches, and a head that reads every token."""

import dataclasses

from robust_clip.models.pretrained import vit
from robust_clip.models.pretrained.transformer import Config, Family, Transformer


def build(config: Config, classes: int) -> Transformer:
    hidden = int(config["hidden_size"] * config.get("mlp_ratio", 4))
    network = vit.build({"layer_norm_eps": 1e-6, **config, "intermediate_size": hidden}, classes)
    design = dataclasses.replace(
        network.design,
        layer_scale=True,
        attended_dropout=0,
        dropout=0,
        path_dropout=config.get("drop_path_rate", 0.0),
    )
    if config.get("use_swiglu_ffn"):  # Two thirds as wide, up to a multiple of 8.
        hidden = (hidden * 2 // 3 + 7) // 8 * 8
        design = dataclasses.replace(design, gated=True, hidden=hidden, activation="silu")
    return network.clone(design=design, pools_mean=True)


DINOV2 = Family(
    build,
    classifier="Dinov2ForImageClassification",
    body="dinov2",
    layers="encoder.layer",
    layer_names=vit.ATTENTION_NAMES
    | {
        "attention_norm": "norm1",
        "attention_scale": "layer_scale1.lambda1",
        "expand": "mlp.fc1",
        "contract": "mlp.fc2",
        "mlp_norm": "norm2",
        "mlp_scale": "layer_scale2.lambda1",
    },
    names=vit.outer_names("dinov2"),
    resizes_positions=True,
)
GATED_DINOV2 = dataclasses.replace(
    DINOV2,
    layer_names={**DINOV2.layer_names, "expand": "mlp.weights_in", "contract": "mlp.weights_out"},
)

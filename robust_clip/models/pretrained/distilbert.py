"""DistilBERT (Sanh et al. 2019): BERT without segments, under other names."""

from robust_clip.models.pretrained import bert
from robust_clip.models.pretrained.block import Design
from robust_clip.models.pretrained.embeddings import Tokens
from robust_clip.models.pretrained.transformer import Config, Family, Head, Transformer


def build(config: Config, classes: int) -> Transformer:
    design = Design(
        width=config["dim"],
        heads=config["n_heads"],
        hidden=config["hidden_dim"],
        activation=config.get("activation", "gelu"),
        epsilon=1e-12,
        attention_dropout=config.get("attention_dropout", 0.1),
        attended_dropout=0.0,
        dropout=config.get("dropout", 0.1),
    )
    embeddings = Tokens(
        vocabulary=config["vocab_size"],
        positions=config["max_position_embeddings"],
        segments=0,
        width=design.width,
        epsilon=design.epsilon,
        dropout=design.dropout,
    )
    head = Head(classes, "relu", dropout=config.get("seq_classif_dropout", 0.2))
    return Transformer(embeddings, design, config["n_layers"], head)


DISTILBERT = Family(
    build,
    classifier="DistilBertForSequenceClassification",
    body="distilbert",
    layers="transformer.layer",
    layer_names={
        "query": "attention.q_lin",
        "key": "attention.k_lin",
        "value": "attention.v_lin",
        "attended": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "expand": "ffn.lin1",
        "contract": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    },
    names=bert.embedding_names("distilbert")
    | {"head.hidden": "pre_classifier", "head.output": "classifier"},
    word_dropout=("dropout",),
)

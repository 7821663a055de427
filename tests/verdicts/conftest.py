import pytest

from tests.support.common import needs

_IDS = {"vocab_size": 256, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
# The scoreboard has only pretrained models of these families.
_STAND_INS = {
    "gpt2": {"initializer_range": 0.15},
    "gpt_neo": {
        "initializer_range": 0.15,
        "attention_types": [[["global", "local"], 1]],
        "num_layers": 2,
    },
    "gpt_neox": {"initializer_range": 0.15, "intermediate_size": 128},
    "t5": {"d_kv": 32, "d_ff": 128, "num_decoder_layers": 2, "decoder_start_token_id": 0},
}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives a family's tiny checkpoint. None of them is a model of the scoreboard's."""
    torch, transformers = needs("torch"), needs("transformers")
    from benchmarks.verdicts.models import TINY, TINY_BY_FAMILY, Checkpoint, Model

    def checkpoint(family):
        folder = tmp_path_factory.getbasetemp() / f"verdicts-{family}"
        if not folder.exists():
            own = _STAND_INS.get(family) or TINY | TINY_BY_FAMILY.get(family, {})
            config = transformers.AutoConfig.for_model(family, **own | _IDS | _SIZES)
            kind = "AutoModelForSeq2SeqLM" if family == "t5" else "AutoModelForCausalLM"
            torch.manual_seed(1)
            network = getattr(transformers, kind).from_config(config)
            for name, weight in network.named_parameters():
                if name.endswith(".bias"):
                    weight.data.normal_(std=0.1)
            if family == "t5":  # Its tied head would otherwise repeat the start token for ever.
                network.decoder.final_layer_norm.weight.data.normal_()
            network.save_pretrained(folder)
        return Checkpoint(Model(family, family, str(folder)), folder)

    return checkpoint

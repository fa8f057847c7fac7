import math

import pytest

from hpcseq.config.compose import Composer
from hpcseq.config.models import Conv, Transformer
from hpcseq.config.trainer import Data, Optim, Train
from hpcseq.errors import UsageError


@pytest.mark.parametrize(
    ("section", "message"),
    [
        (Data(vocab_size=0), "data.vocab_size=0 is out of range; set it to 8 or more"),
        (Data(pairs=["en-de", "en-fr", "en-de "]), "data.pairs has en-de twice"),
        (Data(pairs=["ende"]), "'ende' in data.pairs is not a pair"),
        (Data(pairs=["en-"]), "is not a pair"),
        (Data(pairs=["en-en"]), "is not a pair"),
        (Data(max_dropped=10), "data.max_dropped=10 is no share"),
        (Conv(kernel=0), "model.kernel=0 is out of range"),
        (Optim(schedule="cos"), "optim.schedule=cos is unknown; choose one of noam, linear"),
        (Optim(lr=math.nan), "optim.lr=nan is out of range"),
        (Optim(warmup_steps=0), "optim.warmup_steps=0 is out of range"),
        (Train(steps=0), "train.steps=0 is out of range; set it to 1 or more"),
        (Train(label_smoothing=1), "train.label_smoothing=1 is out of range"),
        (Train(precision="fp16"), "choose one of auto, fp32, bf16"),
        (Transformer(heads=0), "model.heads=0 is out of range"),
        (Transformer(heads=3), "model.heads=3 does not divide model.width="),
    ],
)
def test_a_value_out_of_range_is_refused_by_its_key(section, message):
    with pytest.raises(UsageError) as caught:
        section.check()
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["model=lstm", "data.pairs=[en-xx,en-yy]"], "use model=multilingual_transformer"),
        (["data.monolingual=true"], "use model=unsupervised"),
        (["model=unsupervised", "data.pairs=[en-xx,en-yy]"], "name just two"),
        (["model=conv", "model.kernal=5"], "did you mean model.kernel"),
    ],
)
def test_a_model_that_does_not_suit_its_keys_is_refused(lines, message):
    with pytest.raises(UsageError, match=message):
        Composer().compose(lines)


def test_every_preset_composes():
    composer = Composer()
    found = {
        name: composer.compose([f"experiment={name}"]) for name in composer.options("experiment")
    }
    for config in (found["wmt14_base"], found["wmt14_big"]):
        published = (config.model["width"] * config.optim.warmup_steps) ** -0.5
        assert config.optim.lr == pytest.approx(published, rel=1e-3)

import pytest
from transformers.models.llama import modeling_llama

from midstream.extract import extract
from midstream.schemas import ModelError


def test_patterns_are_refused_if_showing_them_changes_the_activations(llama, tmp_path, monkeypatch):
    real = modeling_llama.eager_attention_forward

    def faulty(module, query, *others, **options):
        return real(module, 2 * query, *others, **options)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", faulty)
    with pytest.raises(ModelError, match="leave pattern out"):
        extract(llama, out=tmp_path, sample=5, sites="resid_post,pattern")
    assert not list(tmp_path.glob("runs/*/"))

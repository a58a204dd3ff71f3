"""The unmodified library model, on one unpacked sample at a time. Nothing here uses Jumar's own computation."""

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification


def stock_model(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )


def stock_classifier(folder, **config):
    return AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager", **config
    )


def distributions(model, tokens, temperature=1.0):
    """Row i has the log-probabilities of what follows token i."""
    logits = model(torch.as_tensor(tokens, dtype=torch.long)[None], use_cache=False).logits[0]
    return (logits.float() / temperature).log_softmax(-1)


def logprobs(model, tokens, trained, temperature=1.0):
    """Of each token where `trained` is set."""
    rows = distributions(model, tokens, temperature)[:-1]
    picked = rows.gather(1, torch.as_tensor(tokens[1:], dtype=torch.long)[:, None])[:, 0]
    return picked[torch.as_tensor(trained[1:], dtype=torch.bool)]


def cross_entropy(model, samples):
    return -torch.cat([logprobs(model, sample.tokens, sample.trained) for sample in samples]).mean()


def gradients(model, loss):
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    found = torch.autograd.grad(loss, list(trained.values()), allow_unused=True, materialize_grads=True)
    return dict(zip(trained, found, strict=True))


def assert_same_gradients(actual, expected, tolerance=1e-5, by_suffix=()):
    """By each parameter's relative L2 error, since an absolute bound would hide faults in small gradients."""
    assert actual.keys() == expected.keys()
    assert any(gradient.any() for gradient in expected.values())
    for name, gradient in expected.items():
        error = (actual[name].double() - gradient.double()).norm()
        allowed = next((own for suffixes, own in by_suffix if name.endswith(suffixes)), tolerance)
        assert error <= allowed * gradient.double().norm(), f"{name}: off by {error / gradient.norm():.2g}"

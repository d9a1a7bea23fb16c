"""Export published sentence-transformers models, and compare their embeddings bit for bit.

    python tests/sweeps/embedders.py [NAME ...]

Each is exported as published, and then from a save of it with two `Dense` modules added.
"""

import sys
import tempfile

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense

import reshard

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
]


def embeddings(model):
    return model.encode(["A cat sat on the mat.", "Hello"], convert_to_tensor=True)


def check(name, work):
    model = SentenceTransformer(name, device="cpu")
    reshard.convert(f"hf://{name}", f"{work}/published", to="hf")
    assert torch.equal(embeddings(SentenceTransformer(f"{work}/published")), embeddings(model))
    dense = [Dense(embeddings(model).shape[1], 64), Dense(64, 64)]
    model = SentenceTransformer(modules=[*model, *dense], device="cpu")
    model.save(f"{work}/base")
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    reshard.save(f"{work}/step", {"model": model})
    reshard.convert(f"{work}/step", f"{work}/trained", to="hf", config_from=f"{work}/base")
    assert torch.equal(embeddings(SentenceTransformer(f"{work}/trained")), embeddings(model))


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as work:
            check(name, work)
        print(f"{name}: the same embeddings")

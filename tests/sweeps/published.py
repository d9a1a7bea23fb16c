"""Load published models by name into their task classes, and compare with `from_pretrained`.

    python tests/sweeps/published.py [NAME ...]

It downloads about 2 GB. The target is on the meta device, so every buffer has to be set too.
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import torch
import transformers
from architectures import assert_same, in_folder, tensors

import reshard

MODELS = {
    "openai-community/gpt2": "GPT2LMHeadModel",
    "google-bert/bert-base-uncased": "BertForMaskedLM",
    "sentence-transformers/all-MiniLM-L6-v2": "BertModel",
    "facebook/dinov2-small": "Dinov2Model",
    "google/vit-base-patch16-224": "ViTForImageClassification",
    "openai/whisper-tiny": "WhisperForConditionalGeneration",
    "google-t5/t5-small": "T5ForConditionalGeneration",
    "facebook/wav2vec2-base-960h": "Wav2Vec2ForCTC",
}


def check(name, work):
    cls = getattr(transformers, MODELS[name])
    truth, info = cls.from_pretrained(name, output_loading_info=True)
    missing, spare = info["missing_keys"], info["unexpected_keys"]
    with torch.device("meta"):
        model = cls(cls.config_class.from_pretrained(name))
    report = reshard.load(f"hf://{name}", model, device="cpu", strict=not (missing or spare))
    assert (set(report.missing), set(report.unexpected)) == (missing, spare), report
    got, expected = (
        {n: t for n, t in tensors(m).items() if n not in missing} for m in (model, truth)
    )
    assert_same(got, expected)
    truth.save_pretrained(work / "hf")
    reshard.convert(truth, work / "out", to="hf")
    assert_same(in_folder(work / "out"), in_folder(work / "hf"))
    print(f"{name}: equal. Missing {len(missing)}, unexpected {len(spare)}. {report.translation}")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as work:
            check(name, Path(work))

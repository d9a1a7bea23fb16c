"""Translate every type of model that the installed transformers can build tiny.

    python tests/sweeps/model_types.py [TYPE ...]

Each check is exact, or refused with a ReshardError, or wrong. The exit status is 1 if any is wrong.
"""

import copy
import gc
import os
import shutil
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import torch
import transformers
from architectures import SMALL, assert_same, in_folder, scrambled, shrunk
from transformers.models.auto import modeling_auto

import reshard

TASKS = ["IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM"]
TASKS += ["IMAGE_CLASSIFICATION", "OBJECT_DETECTION", "CTC"]
MOST_ELEMENTS = 70_000_000
# Where a config's settings depend on each other, those with these words keep their defaults.
KEPT = ["", "layer depth", "head", "position patch image", "layer depth head patch image"]
KEPT += ["head size dim d_ embd"]
VARIANTS = [
    {k: v for k, v in SMALL.items() if "vocab" in k or not any(w in k for w in kept.split())}
    for kept in KEPT
]
VARIANTS.insert(1, SMALL | {"num_key_value_heads": 4, "mamba_n_heads": 4, "mamba_d_head": 16})
# What the defaults of some types lack.
SETTINGS = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "ernie4_5_vl_moe": {
        "text_config": {
            "moe_intermediate_size": [12, 8],
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [1, 1, 2],
            },
        }
    },
    "hunyuan_v1_moe": {"head_dim": 8},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_vl": {"text_config": {"head_dim": 8}},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense", "sparse"]}},
}


def classes():
    """For each type, its class for the first task that it has, and else its base model."""
    found = dict(modeling_auto.MODEL_MAPPING_NAMES)
    for task in TASKS[::-1]:
        found |= getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
    return {kind: n if isinstance(n, str) else n[0] for kind, n in sorted(found.items())}


def tiny(kind, name, folder):
    """A model that transformers itself can build and save, or None."""
    for sizes in VARIANTS:
        with suppress(Exception):
            cls = getattr(transformers, name)
            config = shrunk(cls.config_class(), sizes, **SETTINGS.get(kind, {}))
            with torch.device("meta"):
                hollow = cls(copy.deepcopy(config))
            if sum(t.numel() for t in (*hollow.parameters(), *hollow.buffers())) <= MOST_ELEMENTS:
                model = scrambled(cls(config), 0)
                model.save_pretrained(folder)
                return model
    return None


def load(model, work):
    fresh = scrambled(copy.deepcopy(model), 1)
    reshard.load(work / "hf", fresh)
    assert_same(fresh.state_dict(), model.state_dict())


def export(model, work):
    reshard.save(work / "saved", {"model": model})
    reshard.convert(work / "saved", work / "out", to="hf")
    assert_same(in_folder(work / "out"), in_folder(work / "hf"))


def export_state_dict(model, work):
    """With nothing recorded, and no weights beside the config."""
    (work / "base").mkdir()
    shutil.copy(work / "hf/config.json", work / "base")
    reshard.convert(model.state_dict(), work / "plain", to="hf", config_from=work / "base")
    assert_same(in_folder(work / "plain"), in_folder(work / "hf"))


def outcome(check, model, work):
    try:
        check(model, work)
    except reshard.ReshardError as error:
        return "refused", error
    except Exception as error:
        return "WRONG", repr(error)
    return "exact", ""


def main(kinds):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    gc.freeze()
    counts, every = Counter(), classes()
    for kind in kinds or every:
        with tempfile.TemporaryDirectory() as work:
            model = tiny(kind, every[kind], Path(work, "hf"))
            counts["types", "built" if model else "not built"] += 1
            if not model:
                print("not built", kind, flush=True)
            for check in (load, export, export_state_dict) if model else ():
                result, why = outcome(check, model, Path(work))
                counts[check.__name__, result] += 1
                if why:
                    print(result, check.__name__, kind, *str(why)[:400].split(), flush=True)
    for (check, result), number in sorted(counts.items()):
        print(f"{check}: {number} {result}")
    return any(result == "WRONG" for _, result in counts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

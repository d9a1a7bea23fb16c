"""Each example runs as its first lines say, and passes its own checks."""

import re
import subprocess
import sys

import pytest
from jobs import EXAMPLES, torchrun

SAME = "carries on with the same losses"


@pytest.mark.parametrize(
    ("name", "words", "times"),
    [
        ("bare_state_dict", SAME, 1),
        ("per_rank_files", SAME, 1),
        ("full_state_into_2d", SAME, 2),
        ("optimizer_keys", SAME, 2),
        ("ddp_prefix", SAME, 1),
        ("lora", "the same logits", 2),
        ("ema", "bit for bit", 1),
        ("experts", "with their moments", 3),
        ("generator", "the same logits on both sides", 8),
    ],
)
@pytest.mark.slow
def test_an_example(tmp_path, name, words, times):
    script = EXAMPLES / f"{name}.py"
    sizes = re.findall(r"--nproc-per-node (\d+)", script.read_text())
    imports = re.findall(
        r"^(?:from|import) (peft|transformers)\b", script.read_text(), re.MULTILINE
    )
    printed = [torchrun(ranks, script, tmp_path, imports=imports) for ranks in sizes]
    assert "".join(printed).count(words) == times


@pytest.mark.slow
def test_the_demo_on_a_small_llama(tmp_path):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    sizes = {"vocab_size": 256, "hidden_size": 36, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **heads, tie_word_embeddings=True))
    model.bfloat16().save_pretrained(tmp_path)
    alphabet = {letter: n for n, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(alphabet, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    command = [sys.executable, EXAMPLES / "demo.py", tmp_path]
    printed = subprocess.check_output(command, text=True)
    assert "SIGTERM" in printed and "The state is identical" in printed
    assert re.search(
        r"from the export:\s+The standard type hierarchy of Python.", printed, re.DOTALL
    )

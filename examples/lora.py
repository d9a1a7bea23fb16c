"""A PEFT LoRA adapter is saved alone under FSDP2, and PEFT reads it back.

torchrun --nproc-per-node 2 examples/lora.py runs/lora
"""

import torch
import torch.distributed as dist
import toy
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from transformers import LlamaConfig, LlamaForCausalLM

import reshard


def base_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes))


with toy.job() as folder:
    config = LoraConfig(r=3, target_modules=["q_proj", "v_proj"])
    model = toy.fsdp2(get_peft_model(base_model(), config))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    tokens = torch.arange(24).view(2, 12)
    for _ in range(3):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    # Each rank writes its shards of the adapter, and one of them then makes PEFT's file of it.
    reshard.save(folder / "adapter", get_peft_model_state_dict(model))
    if dist.get_rank() == 0:
        config.save_pretrained(folder / "peft")
        reshard.convert(folder / "adapter", folder / "peft/adapter_model.safetensors", force=True)
    dist.barrier()

    restored = PeftModel.from_pretrained(base_model(), folder / "peft")
    assert torch.equal(restored(tokens).logits, model(tokens).logits)
    assert not torch.equal(restored(tokens).logits, base_model()(tokens).logits)
    print("PEFT's copy gives the same logits")

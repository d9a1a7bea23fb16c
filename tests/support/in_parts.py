"""A tiny Stable Diffusion pipeline and tiny sentence-transformers models."""

import diffusers
import torch
import transformers
from accelerate import Accelerator
from diffusers.training_utils import EMAModel
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

TEXTS = ["a b c", "c a"]
_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 8}


def unet(**settings):
    return diffusers.UNet2DConditionModel(
        block_out_channels=(8,),
        layers_per_block=1,
        sample_size=8,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        cross_attention_dim=16,
        norm_num_groups=4,
        attention_head_dim=2,
        **settings,
    )


def pipeline():
    tokens = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = transformers.CLIPTextConfig(num_hidden_layers=1, **_SIZES, **tokens)
    words = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2, "b</w>": 3}
    return diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4),
        transformers.CLIPTextModel(config),
        transformers.CLIPTokenizer(vocab=words, merges=[], model_max_length=8),
        unet(),
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False, beta_end=0.01),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def image(pipe):
    """Of a pipeline, or of the one in a folder."""
    if not isinstance(pipe, diffusers.DiffusionPipeline):
        pipe = diffusers.DiffusionPipeline.from_pretrained(pipe)
    pipe.set_progress_bar_config(disable=True)
    options = {"height": 8, "width": 8, "output_type": "pt", "num_inference_steps": 2}
    return pipe("a b", generator=torch.Generator().manual_seed(0), **options).images


def average_of(model):
    return EMAModel(model.parameters(), model_cls=type(model), model_config=model.config)


def train(model, folder):
    """Take some steps, and save as diffusers' training scripts do. Returns the average."""
    accelerator, average = Accelerator(cpu=True), average_of(model)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.02))
    for _ in range(4):
        model(torch.randn(1, 4, 8, 8), 1, torch.randn(1, 3, 16)).sample.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        average.step(model.parameters())

    def save(models, weights, output):
        average.save_pretrained(f"{output}/unet_ema")
        models[0].save_pretrained(f"{output}/unet")
        weights.pop()

    accelerator.register_save_state_pre_hook(save)
    accelerator.save_state(folder)
    return average


def encoder(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    transformers.BertTokenizer(vocab={w: n for n, w in enumerate(words)}).save_pretrained(folder)
    config = transformers.BertConfig(num_hidden_layers=1, max_position_embeddings=16, **_SIZES)
    transformers.BertModel(config).save_pretrained(folder)
    return modules.Transformer(str(folder))


def embedder(folder, dense=0, routed=False):
    """`folder` gets the plain BERT that it is made of."""
    steps = [encoder(folder), modules.Pooling(16, "cls")]
    steps += [modules.Dense(16, 16) for _ in range(dense)]
    if routed:
        other = [encoder(folder), modules.Pooling(16, "mean")]
        steps = [modules.Router.for_query_document(steps, other)]
    return SentenceTransformer(modules=[*steps, modules.Normalize()], device="cpu")


def embeddings(model):
    """Of a model, or of the one in a folder."""
    if not isinstance(model, SentenceTransformer):
        model = SentenceTransformer(str(model), device="cpu", local_files_only=True)
    kinds = (model.encode_query, model.encode_document)
    return torch.cat([encode(TEXTS, convert_to_tensor=True) for encode in kinds])


def scramble(*models):
    for parameter in (one for model in models for one in model.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)

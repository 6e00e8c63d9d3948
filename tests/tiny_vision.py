"""Tiny random models that see, pictures for them, and what stock transformers makes of an episode."""

import functools
import io
import random

import PIL.Image
import tiny

PARTS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content if part.type %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""Like most published templates of such models, it drops content that is a string."""

TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
MARKERS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "initializer_range": 0.2}


def picture(seed, size=(20, 20)):
    return PIL.Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def png(seed, size=(20, 20)):
    picture(seed, size).save(saved := io.BytesIO(), "PNG")
    return saved.getvalue()


def _family(name, words):
    """Its tower's type, its own settings, and its processor."""
    import transformers as t

    square = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    clip = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    grids = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]}
    if name in ("idefics3", "smolvlm"):  # SmolVLM's own processor needs torchvision, for videos.
        tiles = t.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        return f"{name}_vision", {"scale_factor": 2}, t.Idefics3Processor(tiles, words, 4, PARTS)
    if name == "llava":
        return (
            "clip_vision_model",
            {},
            t.LlavaProcessor(t.CLIPImageProcessorPil(**square), words, chat_template=PARTS, **clip),
        )
    if name == "llava_next":
        tiles = t.LlavaNextImageProcessorPil(**square, **grids)
        return "clip_vision_model", grids, t.LlavaNextProcessor(tiles, words, chat_template=PARTS, **clip)
    return "siglip_vision_model", {"mm_tokens_per_image": 4}, words


@functools.cache
def make_model(root, family="idefics3"):
    """Save a model under `root` and give its folder. `gemma3` is one that grpoctl shows no images."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    words = tiny.tokenizer()
    words.add_special_tokens({"additional_special_tokens": MARKERS + TILES})
    tower, particulars, processor = _family(family, words)
    ends = {"bos_token_id": None, "eos_token_id": tiny.IM_END, "pad_token_id": tiny.IM_END}
    text = {"model_type": "gemma3_text" if family == "gemma3" else "llama", "vocab_size": len(words), **SHAPE, **ends}
    text |= {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 16}
    vision = {"model_type": tower, "image_size": 16, "patch_size": 4, "num_hidden_layers": 2, **SHAPE}
    token = "image_token_id" if tower == f"{family}_vision" else "image_token_index"
    particulars = particulars | {token: words.convert_tokens_to_ids("<image>"), "pad_token_id": tiny.IM_END}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision, **particulars)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder := root / family)
    processor.save_pretrained(folder)
    return str(folder)


def stock_logprobs(model, processor, episode):
    """Of the sampled tokens of an episode with one context, from one pass with `pixel_values`."""
    import torch

    [(ids, sampled)] = episode.contexts()
    pictures = [PIL.Image.open(image.path) for message in episode.messages for image in message.images]
    inputs = processor(text=["<image>" * len(pictures)], images=[pictures], return_tensors="pt")
    pixels = {key: value for key, value in inputs.items() if key.startswith("pixel_") or key == "image_sizes"}
    tokens = torch.tensor([[processor.image_token_id if id_ < 0 else id_ for id_ in ids]])
    logprobs = model(input_ids=tokens, **pixels).logits[0].float().log_softmax(-1)
    return torch.stack([logprobs[place - 1, ids[place]] for place in sampled])

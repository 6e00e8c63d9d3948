"""What stock transformers and PEFT make of our files. As a script, it runs cards' own lines without grpoctl."""

import json
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import torch

PROBE = list(range(40, 200, 7))
HELLO = [{"role": "user", "content": "hello"}]


@torch.no_grad()
def logprobs(model):
    """Of each token of PROBE after the first."""
    ids = torch.tensor([PROBE])
    return model(input_ids=ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def gap(a, b):
    return float((torch.as_tensor(a) - torch.as_tensor(b)).abs().max())


def load(base, adapter=None, four_bit=False, dtype=torch.float32):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    options = {"quantization_config": BitsAndBytesConfig(**nf4)} if four_bit else {}
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype, **options)
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        return PeftModel.from_pretrained(model, adapter) if adapter else model


def make_adapter(base, folder, spread=0.05, **options):
    """A non-zero adapter, as stock PEFT saves it: for inference."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    config = {"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]} | options
    model = get_peft_model(load(base), LoraConfig(**config))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=spread)
    model.save_pretrained(folder, save_embedding_layers=False)
    return str(folder)


def follow(card):
    """Run a card's lines."""
    names = {}
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names)
    prompt = names["tokenizer"].apply_chat_template(HELLO, tokenize=False)
    return {"logprobs": logprobs(names["model"]).tolist(), "prompt": prompt}


def follow_in_a_new_process(cards):
    """`cards` holds pairs: a card's text, and the folder to run its lines in."""
    done = subprocess.run([sys.executable, __file__], input=json.dumps(cards), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    results = []
    for text, folder in json.load(sys.stdin):
        os.chdir(Path(folder))
        results.append(follow(text))
    assert "grpoctl" not in sys.modules
    print(json.dumps(results))

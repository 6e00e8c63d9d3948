"""Model families: an architecture, its real chat template, and how its models write a reply. No template is ours."""

import re
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

import pytest
import tiny
from huggingface_hub import hf_hub_download

JSON_CALL = '<tool_call>\n{"name": "add", "arguments": {"terms": [2, 3]}}\n</tool_call>'
PLAIN_CALL = JSON_CALL.replace("\n", "")
XML_CALL = "<tool_call>\n<function=add>\n<parameter=terms>\n[2, 3]\n</parameter>\n</function>\n</tool_call>"
MARKUP = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<(?:start|end)_of_turn>|\[/?(?:INST|THINK|SYSTEM_PROMPT)\]|</?s>')


@dataclass(frozen=True)
class Family:
    """`template` names a file of TRL's, or a model on the Hub. `thought` and `lead` go before a reply's text."""

    architecture: str
    template: str
    end: str = "<|im_end|>"
    call: str = PLAIN_CALL
    call_end: str | None = None
    thought: str = "<think>{}</think>"
    lead: str = ""
    arguments: dict = field(default_factory=dict)

    def calling(self, thought):
        return self.thought.format(thought) + self.call + (self.call_end or self.end)

    def saying(self, thought, text):
        return self.thought.format(thought) + self.lead + text + self.end

    def tokenizer(self):
        """Bytes, and a special token for each of the template's markers."""
        words = tiny.tokenizer(template := self._template())
        markers = sorted({self.end, *MARKUP.findall(template)})
        words.add_special_tokens({"eos_token": self.end, "bos_token": "<s>", "extra_special_tokens": markers})
        return words

    def _template(self):
        if "/" in self.template:
            try:
                return Path(hf_hub_download(self.template, "chat_template.jinja")).read_text()
            except OSError as error:
                pytest.skip(f"{self.template} did not download: {error}")
        if not (file := files("trl") / f"chat_templates/{self.template}.jinja").is_file():
            pytest.skip(f"This TRL has no {self.template}.jinja.")
        return file.read_text()


FAMILIES = {
    "Llama 3.2": Family("llama", "llama3_2", "<|eot_id|>", '{"name": "add", "parameters": {"terms": [2, 3]}}'),
    "Qwen2.5": Family("qwen2", "qwen2_5", call=JSON_CALL),
    "Qwen3": Family("qwen3", "qwen3", call=JSON_CALL),
    "Qwen3 MoE": Family("moe", "qwen3_thinking_2507", call=JSON_CALL, thought="{}</think>"),
    "Qwen3.5": Family("hybrid", "qwen3_5_think", call=XML_CALL, thought="{}</think>"),
    "Gemma 3": Family("gemma3", "gemma3", "<end_of_turn>"),
    "Gemma 4": Family(
        "gemma4",
        "gemma4",
        "<turn|>",
        "<|tool_call>call:add{terms:[2,3]}<tool_call|>",
        call_end="<|tool_response>",
        thought="<|channel>thought\n{}<channel|>",
        arguments={"enable_thinking": True},
    ),
    "gpt-oss": Family(
        "gpt_oss",
        "gptoss",
        "<|return|>",
        ' to=functions.add<|channel|>commentary json<|message|>{"terms": [2, 3]}',
        call_end="<|call|>",
        thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        lead="<|channel|>final<|message|>",
    ),
    "Mistral 7B": Family("sliding", "mistral_v3", "</s>"),
    "Mistral Medium 3.5": Family("ministral3", "mistral_medium_3_5_v2", "</s>", thought="[THINK]{}[/THINK]"),
    "Phi-4-mini": Family("phi3", "phi4_mini", "<|end|>"),
    "Granite 4": Family("granite_hybrid", "ibm-granite/granite-4.0-350m", "<|end_of_text|>", JSON_CALL),
    "LFM2.5": Family("lfm2", "lfm2_2_5_v2", call="<|tool_call_start|>[add(terms=[2, 3])]<|tool_call_end|>"),
    "SmolLM3": Family("smollm3", "HuggingFaceTB/SmolLM3-3B"),
}

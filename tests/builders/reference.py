"""What transformers computes for a safetensors folder, in float32."""

import torch
from transformers import AutoModelForCausalLM


def reference_model(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    # A tensor that transformers did not find would be left random, with only a warning.
    assert not any(report.values()), f"transformers did not load {folder} whole: {report}"
    return model.eval()


@torch.inference_mode()
def reference_logprobs(folder, token_ids):
    """Row i is the distribution of the token after `token_ids[i]`: [tokens, vocab]."""
    logits = reference_model(folder)(torch.tensor([list(token_ids)]), use_cache=False).logits
    return logits[0].log_softmax(-1)

"""What a model may ask for that plait does not do."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch

PASS_BOUNDARIES = "pass cu_seq_lens_q and cu_seq_lens_k"

# Keywords that change a layer's result. The rest (position_ids, use_cache...) only pass through on their way elsewhere.
_KEYWORDS = {
    "position_bias": "a bias on the attention scores",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}


def advice(what: str, fix: str = "") -> str:
    ways_out = f"{fix}, or switch" if fix else "switch"
    back = "plait.hosts.transformers.disable(model) or another attn_implementation"
    return f"plait does not support {what}: {ways_out} back with {back}"


def refuse(what: str, fix: str = "") -> NoReturn:
    raise NotImplementedError(advice(what, fix))


CUSTOM_MASK = advice("a custom attention mask", "pass a [batch, tokens] padding mask")
PACKED_BY_POSITION = advice("a packed batch with only position_ids that restart", PASS_BOUNDARIES)
PACKED_WITH_CACHE = advice("a packed batch with a cache", "pass use_cache=False and no cache")
PACKED_WITH_PADDING = advice("a packed batch with padding", "drop attention_mask")


def cache_in(keywords: Mapping[str, Any]) -> Any:
    """Its name depends on the layer and the version of Transformers."""
    for name in ("cache", "past_key_values", "cache_params"):
        if keywords.get(name) is not None:
            return keywords[name]
    return None


def why_not_keywords(keywords: Mapping[str, Any], config: Any) -> str | None:
    if keywords.get("output_attentions", getattr(config, "_output_attentions", False)):
        return advice("output_attentions", "leave it off")
    for name, what in _KEYWORDS.items():
        if keywords.get(name) is not None:
            return advice(f"{what} ({name})")
    given = [name for name in ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx") if keywords.get(name) is not None]
    if given and ("cu_seq_lens_q" not in given or "cu_seq_lens_k" not in given):
        return advice(f"a packed batch with only {' and '.join(given)}", PASS_BOUNDARIES)
    return None


def refuse_model_call(model: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
    """A forward pre-hook, for what a model may not tell its layers, or tell them only after writing to its cache."""
    if torch.is_grad_enabled():  # the layers then fall back on the stock code
        return
    if refusal := why_not_keywords(keywords, model.config):
        raise NotImplementedError(refusal)
    if keywords.get("cu_seq_lens_q") is None:
        return
    use_cache = (
        getattr(model.config, "use_cache", False) if keywords.get("use_cache") is None else keywords["use_cache"]
    )
    if use_cache or cache_in(keywords) is not None:  # a cache has one history for the whole row
        raise NotImplementedError(PACKED_WITH_CACHE)

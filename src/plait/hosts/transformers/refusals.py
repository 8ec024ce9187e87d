"""What a model may ask for that plait does not do."""

from collections.abc import Mapping
from typing import Any, NoReturn

PASS_BOUNDARIES = "pass cu_seq_lens_q and cu_seq_lens_k"
_CACHE_NAMES = ("past_key_values", "cache")  # renamed in later versions

# Keywords that change a layer's result. The rest (position_ids, use_cache...) only pass through on their way elsewhere.
_KEYWORDS = {
    "position_bias": "a bias on the attention scores",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}


def advice(what: str, fix: str = "") -> str:
    ways_out = f"{fix}, or call" if fix else "call"
    return f"plait does not support {what}: {ways_out} plait.hosts.transformers.disable(model)"


def refuse(what: str, fix: str = "") -> NoReturn:
    raise NotImplementedError(advice(what, fix))


def refuse_custom_mask() -> NoReturn:
    refuse("a custom attention mask", "pass a [batch, tokens] padding mask")


def refuse_keywords(keywords: Mapping[str, Any]) -> None:
    for name, what in _KEYWORDS.items():
        if keywords.get(name) is not None:
            refuse(f"{what} ({name})")


def refuse_model_call(model: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
    """A forward pre-hook, for what a model may not tell its layers, or tell them only after writing to its cache."""
    if keywords.get("output_attentions", model.config.output_attentions):
        refuse("output_attentions", "leave it off")
    given = [name for name in ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx") if keywords.get(name) is not None]
    if not given:
        return
    if "cu_seq_lens_q" not in given or "cu_seq_lens_k" not in given:
        refuse(f"a packed batch with only {' and '.join(given)}", PASS_BOUNDARIES)
    use_cache = (
        getattr(model.config, "use_cache", False) if keywords.get("use_cache") is None else keywords["use_cache"]
    )
    has_cache = any(keywords.get(name) is not None for name in _CACHE_NAMES)
    if use_cache or has_cache:  # a cache has one history for the whole row
        refuse("a packed batch with a cache", "pass use_cache=False and no past_key_values")

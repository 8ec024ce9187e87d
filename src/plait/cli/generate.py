"""`plait generate`."""

import sys
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from plait.cli.common import CommandError, best_device, describe_device, first_line
from plait.core.op import record_choices


class Precision(str, Enum):
    auto = "auto"
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


def _load(name: str, dtype: Precision) -> tuple[Any, Any]:
    path = Path(name).expanduser()
    if path.exists() or name.startswith((".", "/", "~")):
        if not (path / "config.json").is_file():
            raise CommandError(f"{name} is not a folder with a config.json: pass a hub name or a saved model's folder")
        name = str(path)
    try:
        import transformers
    except ImportError as error:
        raise CommandError(
            f"generate needs Transformers ({first_line(error)}): pip install 'transformers>=5.17'"
        ) from error
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype.value, trust_remote_code=False)
        return model, transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub client, the config and each file format raise their own
        raise CommandError(f"cannot load {name}: {first_line(error)}") from error


def generate(
    name: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face hub name, or a folder.")],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The user's message, or the text to continue.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many tokens.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    dtype: Annotated[Precision, typer.Option(help="auto is the checkpoint's on a GPU, else float32.")] = Precision.auto,
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if it has one.")] = True,
) -> None:
    """Stream text from a Transformers model running on plait."""
    if not prompt:
        raise CommandError("the prompt is empty: give the model some text")
    device = best_device()
    model, tokenizer = _load(name, Precision.float32 if dtype is Precision.auto and device.type == "cpu" else dtype)

    from transformers import TextStreamer

    from plait.hosts.transformers import enable

    replaced = enable(model.to(device))
    if chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
    else:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
    if not ids.numel():
        raise CommandError(f"the tokenizer of {name} makes no tokens of the prompt: check that its files are there")
    ids = ids.to(device)
    model.generation_config.cache_implementation = None  # on a static cache, one reply would wait to be compiled
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    with record_choices() as choices:
        tokens = model.generate(
            ids,
            attention_mask=ids.new_ones(ids.shape),
            max_new_tokens=max_new_tokens,
            streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
            **sampling,
        )
    backends = ", ".join(sorted({choice.backend for choice in choices}))
    print(
        f"plait: {tokens.shape[1] - ids.shape[1]} tokens on {describe_device(device)}; "
        f"{len(replaced)} layers, backend {backends}",
        file=sys.stderr,
    )

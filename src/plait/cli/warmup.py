"""`plait warmup`: fills Triton's cache with a model's kernels."""

from typing import Annotated

import typer

from plait.cli.common import CommandError


def warmup(
    model: Annotated[str, typer.Argument(help="A config.json, its folder, or a name on the Hugging Face Hub.")],
    tp: Annotated[int, typer.Option(help="The number of tensor-parallel ranks.")] = 1,
    host: Annotated[str, typer.Option(help="Whose calls to prepare for: native, sglang or transformers.")] = "native",
    dtype: Annotated[str | None, typer.Option(show_default="the model's", help="Of the activations.")] = None,
    state_dtype: Annotated[str, typer.Option(help="Of the delta rule's pool.")] = "float32",
    kv_dtype: Annotated[
        str | None, typer.Option(show_default="--dtype", help="Of the KV cache. It may be float8_e4m3fn.")
    ] = None,
    page_size: Annotated[int | None, typer.Option(show_default="the host's", help="Of the KV cache.")] = None,
    ring: Annotated[int, typer.Option(help="The length of a ReplaySSM ring, or 0 for none.")] = 0,
    drafts: Annotated[int, typer.Option(help="A request's tokens in a speculative step, or 0 for none.")] = 0,
    jobs: Annotated[int | None, typer.Option(show_default="one for each core", help="Compiling processes.")] = None,
) -> None:
    """Compile every kernel that a model will need on this GPU, so that its first requests do not wait."""
    from plait.startup.task import checked_task
    from plait.startup.warmup import fill_cache

    task = checked_task(
        model,
        tp=tp,
        host=host,
        dtype=dtype,
        state_dtype=state_dtype,
        kv_dtype=kv_dtype,
        page_size=page_size,
        ring=ring,
        drafts=drafts,
        device=None,
        jobs=jobs,
    )
    done = fill_cache(task)
    if not done.kernels:
        raise CommandError("nothing was compiled, since every op runs on PyTorch here: `plait doctor` says why")
    cached = done.kernels - done.compiled
    typer.echo(
        f"{done.kernels} kernels are ready after {done.seconds:.1f} s: {done.compiled} compiled, {cached} cached."
    )

"""``normkit diagnose``."""

import json
from pathlib import Path
from typing import Annotated

import typer

from normkit.cli.options import Encoding, Model, Quiet, TrustRemoteCode
from normkit.errors import FileError, OptionError


def diagnose(
    model: Model,
    text: Annotated[
        Path | None, typer.Option(help="A text file, plain or gzipped.", readable=False)
    ] = None,
    images: Annotated[Path | None, typer.Option(help="A folder of images.", readable=False)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write a page with plots here; or JSON, to a .json."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
    loss: Annotated[
        bool, typer.Option("--loss", help="Add gradient norms, of a language model's loss.")
    ] = False,
    float32: Annotated[
        bool, typer.Option("--float32", help="Run in float32, and not in the stored type.")
    ] = False,
    length: Annotated[int, typer.Option(min=2, help="Tokens a sequence.")] = 128,
    batch_size: Annotated[int, typer.Option(min=1, help="Sequences or images a batch.")] = 4,
    batches: Annotated[int, typer.Option(min=1, help="The most batches to run.")] = 8,
    encoding: Encoding = None,
    quiet: Quiet = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Show what a model's norms do to its signal, and what to do about it.

    Without --text or --images, it runs on a small built-in sample.
    """
    if text and images:
        raise OptionError("Give --text or --images, not both.")
    if output:
        _check_output(output, [Path(model), text, images], overwrite)

    from normkit import _hf, diagnostics
    from normkit.diagnostics import report
    from normkit.diagnostics.samples import Limits, batches_for, list_images, load_text
    from normkit.report import terminal
    from normkit.rewrite import serialization

    content = load_text(text, encoding) if text else None
    paths = list_images(images) if images else None
    if not quiet:
        terminal.say(f"Loading {model}")
    with _hf.without_progress_bars(quiet):
        network = serialization.load_any(model, trust_remote_code=trust_remote_code)
    if float32:
        network.float()
    limits = Limits(length, batch_size, batches)
    data = batches_for(network, content, paths, limits, labels=loss)
    diagnosis = diagnostics.diagnose(network, data, progress=not quiet)
    diagnosis.notes += data.notes

    if output:
        is_json = output.name.lower().removesuffix(".gz").endswith(".json")
        (diagnosis.to_json if is_json else diagnosis.to_html)(output)
    if as_json:
        typer.echo(json.dumps(diagnosis.to_dict(), indent=1))
    else:
        written = ["", f"Report: {output}"] if output else []
        terminal.show_sections([*report.sections(diagnosis, diagnosis.findings), *written])


def _check_output(output: Path, inputs: list[Path | None], overwrite: bool) -> None:
    """Refuse now, and not after the work."""
    from normkit._files import check_destination

    check_destination(output, overwrite=True)
    target = output.resolve()
    # A page in a model's folder is an earlier report. Any other file there may be the model's.
    around = [target] if output.suffix.lower() == ".html" else [target, *target.parents]
    if output.exists() and any(path.resolve() in around for path in inputs if path):
        raise FileError(f"{output} is part of the input. Choose another name for the report.")
    check_destination(output, overwrite=overwrite)

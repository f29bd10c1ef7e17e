"""`rl export`."""

import argparse
from pathlib import Path

from ..errors import RunError
from ..reporting.extras import require
from ..reporting.files import file_kind
from .arguments import parse_for_run


def export(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="The run folder.")
    kinds = "FILE.pt2 for torch.export, or FILE.onnx; for a language model, a new folder. "
    kinds += "(default: RUN/policy.pt2, or RUN/merged)"
    parser.add_argument("--out", metavar="FILE", type=Path, help=kinds)
    parser.add_argument("--checkpoint", metavar="STEP", help="A saved step, or best. (default: the last)")
    types = ("float32", "bfloat16", "float16")
    parser.add_argument("--dtype", choices=types, help="Of a language model's weights. (default: float32)")
    options = parse_for_run(parser, arguments)
    if _is_language_run(options.run):
        from ..exporting.language import export_merged

        out = options.out or options.run / "merged"
        steps = export_merged(options.run, out, options.checkpoint, options.dtype or "float32")
        print(f"Wrote {out}, the merged model of step {steps:,}, with its tokenizer.")
        return
    if options.dtype:
        raise RunError(f"--dtype is for language models, and {options.run} is not the run of one.")
    out = options.out or options.run / "policy.pt2"
    onnx = file_kind(out, (".pt2", ".onnx")) == ".onnx"
    if onnx:
        require("An ONNX file", "onnx", "onnxscript", "onnxruntime")

    from .. import exporting

    found = exporting.export(options.run, out, options.checkpoint)
    same = f"{found['agreeing']} of {found['compared']} steps"
    print(f"Wrote {out}, the policy of step {found['steps']:,}. It gave the policy's action in {same}.")
    for side in ("inputs", "outputs"):
        for name, leaf in found[side].items():
            print(f"  {side[:-1]:<8}{name}: {leaf['dtype']} [{', '.join(map(str, leaf['shape']))}]")
    given, taken = (
        ", ".join(dict.fromkeys(name.partition(".")[0] for name in found[side]))
        for side in ("inputs", "outputs")
    )
    if not onnx:
        print(f"To act: {taken} = torch.export.load({str(out)!r}).module()({given})")
    if "memory" in found["inputs"]:
        print("memory is zeros at the start of an episode, and then the last step's next_memory.")
    if "usage" in found:
        print(found["usage"])


def _is_language_run(run: Path) -> bool:
    from ..config.settings import read_settings

    return (run / "config.yaml").is_file() and "lora_rank" in read_settings(run / "config.yaml")

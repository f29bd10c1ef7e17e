"""`rl export`."""

import argparse
from pathlib import Path

from ..reporting.extras import require
from ..reporting.files import file_kind


def export(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="The run folder.")
    kinds = "FILE.pt2 for torch.export, or FILE.onnx. (default: RUN/policy.pt2)"
    parser.add_argument("--out", metavar="FILE", type=Path, help=kinds)
    parser.add_argument("--checkpoint", metavar="STEP", help="A saved step, or best. (default: the last)")
    options = parser.parse_args(arguments)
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

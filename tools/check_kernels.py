"""Checks the machine code of the kernels that cargo built. Reads cargo's JSON messages on standard input.

No kernel may spill registers or have its wgmmas serialized, and the convolutions must use the tensor cores.
From Hopper on, a kernel must wait for those before it ahead of its first access to global memory.
"""

import json
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

# Kernel names, the targets that they must be built for, and the instruction that they must hold.
TENSOR_CORE_RULES = [
    (r"conv_.*_sm90", ["sm_90a"], "HGMMA"),
    (r"conv_.*_sm80", ["sm_80", "sm_90a"], "HMMA"),
]
TOOLS = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")


def built_fatbins() -> list[Path]:
    """The images that build.rs embedded."""
    messages = [json.loads(line) for line in sys.stdin]
    lists = [Path(m["out_dir"], "kernels.rs") for m in messages if m["reason"] == "build-script-executed"]
    source = next((path.read_text() for path in lists if path.exists()), None)
    if source is None:
        sys.exit("cargo did not finish the build")
    return [Path(path) for path in re.findall(r'include_bytes!\("(.*?)"\)', source)]


def log_problems(log: str) -> Iterator[str]:
    for entry in log.split("Compiling entry function ")[1:]:
        if spilled := re.search(r"[1-9]\d* bytes spill (stores|loads)", entry):
            yield f"{entry.splitlines()[0]}: {spilled[0]}"
    yield from (line for line in log.splitlines() if re.search("are serialized|wait is injected", line))


def machine_code(fatbin: Path) -> Iterator[tuple[tuple[str, str], str]]:
    """Each kernel's name and target, and its SASS."""
    command = [str(TOOLS / "cuobjdump"), "-sass", str(fatbin)]
    listing = subprocess.check_output(command, text=True, env=os.environ | {"NVDISASM_PATH": str(TOOLS)})
    for section in listing.split("code for ")[1:]:
        for function in section.split("Function : ")[1:]:
            yield (function.split(maxsplit=1)[0], section.split(maxsplit=1)[0]), function


def tensor_core_problems(code: dict[tuple[str, str], str]) -> Iterator[str]:
    for pattern, targets, instruction in TENSOR_CORE_RULES:
        names = sorted({name for name, _ in code if re.fullmatch(pattern, name)})
        if not names:
            yield f"no kernel is named {pattern}"
        for name in names:
            lacking = [target for target in targets if f" {instruction}." not in code.get((name, target), "")]
            yield from (f"'{name}' for '{target}' has no {instruction}" for target in lacking)


def waiting_problems(code: dict[tuple[str, str], str]) -> Iterator[str]:
    """ACQBULK is `await_earlier_kernels`. A load through the read-only cache may see what was there before it."""
    for (name, target), sass in code.items():
        first = re.search(r" (ACQBULK|LDG|STG|LDGSTS|UTMALDG|UBLKCP)\b", sass)
        if target == "sm_90a" and (not first or first[1] != "ACQBULK" or ".CONSTANT" in sass):
            yield f"'{name}' may touch global memory before earlier kernels have finished"


def ptx_waiting_problems(fatbin: Path) -> Iterator[str]:
    """The same for the PTX that chips after Hopper get."""
    listing = subprocess.check_output([str(TOOLS / "cuobjdump"), "-ptx", str(fatbin)], text=True)
    sections = [section for section in listing.split("Fatbin ptx code:") if re.search(r"\.target sm_90\b", section)]
    if not sections:
        yield f"{fatbin.name} has no PTX for compute_90"
    for entry in (entry for section in sections for entry in section.split(".entry ")[1:]):
        first = re.search(r"griddepcontrol\.wait|ld\.global|st\.global|cp\.async", entry)
        if not first or first[0] != "griddepcontrol.wait" or "ld.global.nc" in entry:
            yield f"'{entry.split('(')[0]}' in PTX may touch global memory before earlier kernels have finished"


def main() -> None:
    fatbins = built_fatbins()
    if not fatbins:
        print("Skipped the check of the machine code: no kernels were built.", file=sys.stderr)
        return
    code = dict(kernel for fatbin in fatbins for kernel in machine_code(fatbin))
    problems = [problem for fatbin in fatbins for problem in log_problems(fatbin.with_suffix(".log").read_text())]
    problems += [*tensor_core_problems(code), *waiting_problems(code)]
    problems += [problem for fatbin in fatbins for problem in ptx_waiting_problems(fatbin)]
    if problems:
        sys.exit("\n".join(problems))
    print(f"{len({name for name, _ in code})} kernels: no spills, and tensor cores where due.", file=sys.stderr)


if __name__ == "__main__":
    main()

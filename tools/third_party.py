"""Prints the notices of the crates that are linked into d2hu, which must go with any binary that is passed on.

It fails on a crate whose licence asks for more than that.
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

# MPL-2.0 also asks that users be told where the crate's source is, which the list does.
ALLOWED = {
    *("0BSD", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "BSL-1.0", "CC0-1.0", "CDLA-Permissive-2.0", "ISC"),
    *("LLVM-exception", "MIT", "MIT-0", "MPL-2.0", "Unicode-3.0", "Unlicense", "Zlib"),
}
NOTICE_FILE = re.compile(r"licen[cs]e|copying|copyright|notice", re.IGNORECASE)
PREFACE = """\
The d2hu binary holds code from the works below. Each crate is unchanged, and its source is at the address given.
Where a crate brings no licence file, the standard text of its licence applies, with its authors as the holders.

The Rust standard library: MIT OR Apache-2.0, by The Rust Project Developers
NVIDIA's NVTX headers, within the crate nvtx: Apache-2.0 WITH LLVM-exception, copyright NVIDIA Corporation
The GPU kernels were compiled with NVIDIA's CUDA Toolkit, and hold code from its headers and device library.
"""


def cargo(*arguments: str) -> str:
    return subprocess.run(["cargo", *arguments, "--locked"], check=True, stdout=subprocess.PIPE, text=True).stdout


def linked_crates() -> list[dict[str, Any]]:
    tree = cargo("tree", "--features", "python", "--edges", "normal,no-proc-macro", "--prefix", "none")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()[1:]}
    packages = json.loads(
        cargo("metadata", "--features", "python", "--format-version", "1", "--filter-platform", "host-tuple")
    )["packages"]
    return [crate for crate in packages if (crate["name"], f"v{crate['version']}") in linked]


def main() -> None:
    print(PREFACE)
    users_of_text = defaultdict(list)
    for crate in linked_crates():
        name, licence = f"{crate['name']} {crate['version']}", crate["license"] or "unknown"
        if not set(re.findall(r"[\w.+-]+", licence)) <= ALLOWED | {"OR", "AND", "WITH"}:
            sys.exit(f"{name} is under {licence}. If that lets a binary be passed on, add it to ALLOWED in {__file__}")
        authors = f", by {', '.join(crate['authors'])}" if crate["authors"] else ""
        print(f"{name}: {licence}{authors}. {crate['repository'] or ''}".rstrip())
        for path in sorted(Path(crate["manifest_path"]).parent.rglob("*")):
            if path.is_file() and NOTICE_FILE.match(path.name) and path.suffix != ".rs":
                users_of_text[path.read_text(encoding="utf-8").strip()].append(name)
    for text, users in users_of_text.items():
        print(f"\n{'=' * 80}\nFrom {', '.join(dict.fromkeys(users))}:\n\n{text}")


if __name__ == "__main__":
    main()

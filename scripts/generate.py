# /// script
# requires-python = ">=3.11"
# dependencies = ["grpcio-tools==1.71.2", "mypy-protobuf==3.6.0", "setuptools"]
# ///
"""Generate Python code from the protos, or with --check, fail if the committed code is stale.

The generator is held at 1.71, in an environment of its own, because its output runs on protobuf
5.29 and newer. A later one would force its own protobuf on everyone who installs the SDK.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GENERATED = "*_pb2*.py*"


def protoc(*arguments: str) -> None:
    tools = Path(sys.executable).parent
    plugins = [f"--plugin={tools / name}" for name in ("protoc-gen-mypy", "protoc-gen-mypy_grpc")]
    command = [sys.executable, "-m", "grpc_tools.protoc", "-Iprotos", "-Iserver", *plugins]
    if subprocess.run([*command, *arguments], cwd=ROOT, check=False).returncode:
        sys.exit(1)


def generate(source: str, package: str, target: str) -> tuple[Path, dict[str, bytes]]:
    """Return the folder for a package's generated code, and the files that it should hold."""
    protos = sorted((ROOT / source / package).glob("*.proto"))
    with tempfile.TemporaryDirectory() as out:
        for proto in protos:
            outputs = [f"--python_out={out}", f"--mypy_out=quiet:{out}"]
            if b"\nservice " in proto.read_bytes():
                outputs += [f"--grpc_python_out={out}", f"--mypy_grpc_out=quiet:{out}"]
            protoc(*outputs, str(proto.relative_to(ROOT)))
        files = {path.name: path.read_bytes() for path in Path(out, package).glob(GENERATED)}
    return ROOT / target / package, files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare, and change nothing")
    check = parser.parse_args().check

    stale = []
    for folder, wanted in (
        generate("protos", "steerq/v1", "client"),
        generate("server", "steerq_server/store", "server"),
    ):
        found = {path.name: path.read_bytes() for path in folder.glob(GENERATED)}
        for name in sorted(wanted.keys() | found.keys()):
            if wanted.get(name) == found.get(name):
                continue
            if check:
                stale.append(str((folder / name).relative_to(ROOT)))
            elif name in wanted:
                (folder / name).write_bytes(wanted[name])
            else:
                (folder / name).unlink()
    if stale:
        sys.exit(f"Generated code is out of date; run `make generate`: {', '.join(stale)}")


if __name__ == "__main__":
    main()

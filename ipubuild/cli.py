"""The `ipubuild` command. Each subcommand imports what it needs, so that `--help` is quick."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ipubuild.core.errors import BuildError
from ipubuild.core.output import protect_standard_streams
from ipubuild.ipu.requirements import require

_FAULT, _INTERRUPTED = 2, 130
_TOKENS = 20


def main(arguments: Sequence[str] | None = None) -> int:
    protect_standard_streams()
    options = _parser().parse_args(arguments)
    try:
        return int(options.command(options))
    except BuildError as error:
        print(f"ipubuild: {error}", file=sys.stderr)
    except OSError as error:
        print(
            f"ipubuild: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}",
            file=sys.stderr,
        )
    except MemoryError:
        print("ipubuild: out of memory; if `ulimit -v` is set, raise it", file=sys.stderr)
    except KeyboardInterrupt:
        return _INTERRUPTED
    return _FAULT


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import distributions, version

        names = "ipubuild", "ipubuild-core"
        print(", ".join(f"{name} {version(name)}" for name in names if any(distributions(name=name))))
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ipubuild",
        description="Starts projects and works with packages. Builds are doit tasks: see `doit list`.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version, and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    init = commands.add_parser("init", help="write a working project")
    init.add_argument("folder", metavar="DIR", type=Path, nargs="?", default=Path())
    own = "to wrap your own tools, with no model rules; it notices a cargo, CMake or make project"
    init.add_argument("--commands", action="store_true", help=own)
    init.set_defaults(command=_init)

    run = commands.add_parser("run", help="run a package on the simulator")
    run.add_argument("package", metavar="PKG", type=_package)
    kinds = "an image, a folder of images, a file with a sentence on each line, or a .npy or .npz of arrays"
    # With nargs="*", argparse would refuse inputs that come after an option.
    run.add_argument("inputs", metavar="INPUT", type=Path, nargs="+", default=[], help=kinds).required = False
    run.add_argument("--text", nargs="+", action="extend", default=[], help="sentences, in place of INPUT")
    pair = "two texts that go in together, such as a question and a passage; it may be repeated"
    run.add_argument("--pair", nargs=2, metavar="TEXT", action="append", dest="text", help=pair)
    run.add_argument("--truncate", action="store_true", help="cut each text that is too long for the model")
    run.add_argument("--prompt", help="for a decoder: a text to continue, in place of INPUT and OUT.npy")
    run.add_argument("--tokens", metavar="N", type=int, help=f"the most new tokens (default: {_TOKENS})")
    rows = "one row for each image or text"
    run.add_argument("-o", "--output", metavar="OUT.npy", type=Path, help=rows)
    run.add_argument(
        "--refill", action="store_true", help="make each buffer NaN when its life ends, to show stale reads"
    )
    run.set_defaults(command=_run)

    inspect = commands.add_parser("inspect", help="describe a package, and profile its cycles")
    inspect.add_argument("package", metavar="PKG", type=_package)
    inspect.add_argument("--json", action="store_true", help="print JSON, which has both profiles in full")
    grouping = "list the cycles of each operation (the default), or of each of the model's modules"
    inspect.add_argument("--by", choices=["operation", "module"], default="operation", help=grouping)
    inspect.add_argument("--all", action="store_true", help="show every row, however few its cycles")
    inspect.set_defaults(command=_inspect)

    diff = commands.add_parser("diff", help="compare two packages, and exit with 1 if they differ")
    diff.add_argument("a", metavar="A", type=_package)
    diff.add_argument("b", metavar="B", type=_package)
    diff.add_argument("--all", action="store_true", help="show every change, not each section's first few")
    diff.set_defaults(command=_diff)

    keygen = commands.add_parser("keygen", help="make a key pair for signing cache records")
    where = "for the secret key (default: ~/.config/ipubuild/signing.key)"
    keygen.add_argument("file", metavar="FILE", type=Path, nargs="?", help=where)
    keygen.set_defaults(command=_keygen)
    return parser


def _package(name: str) -> Path:
    """A package is mapped into memory, so a pipe cannot serve, and opening one might wait for ever."""
    with suppress(OSError):  # Reading it will say what is wrong.
        if Path(name).is_fifo():
            raise argparse.ArgumentTypeError(f"{name} is a pipe, and a package must be a regular file")
    return Path(name)


def _keygen(options: argparse.Namespace) -> int:
    from ipubuild.core.store.remote.signing import default_file, generate

    file = options.file or default_file()
    public, is_new = generate(file)
    use = "Builds sign with it" if file == default_file() else "Name it in IPUBUILD_SIGNING_KEY"
    print(f"{'Wrote the' if is_new else 'Kept the existing'} secret key {file}. {use}.", file=sys.stderr)
    print("Add its public key to trusted_keys, under [remote] in cache/policy.toml:", file=sys.stderr)
    print(public)
    return 0


def _init(options: argparse.Namespace) -> int:
    from ipubuild.init import init

    if not options.commands:
        require("Without --commands, `ipubuild init` writes model rules. Each")
    for line in init(options.folder, options.commands):
        print(line)
    return 0


def _run(options: argparse.Namespace) -> int:
    require("`ipubuild run`")
    from ipubuild.ipu.tasks.run import generate, run

    is_prompted = options.prompt is not None
    if bool(options.inputs) + bool(options.text) + is_prompted != 1:
        raise BuildError("run takes either INPUT files or --text, or for a decoder --prompt")
    if is_prompted and (options.output or options.truncate):
        raise BuildError("--prompt prints its text, and takes neither -o nor --truncate")
    if is_prompted:
        generate(
            options.package,
            options.prompt,
            _TOKENS if options.tokens is None else options.tokens,
            options.refill,
        )
    elif options.tokens is not None:
        raise BuildError("--tokens needs --prompt")
    elif options.output is None:
        raise BuildError("run needs a file for the outputs; name one with -o OUT.npy")
    else:
        print(
            run(
                options.package,
                options.inputs,
                options.output,
                options.refill,
                options.text,
                options.truncate,
            )
        )
    return 0


def _diff(options: argparse.Namespace) -> int:
    require("`ipubuild diff`")
    from ipubuild.ipu.package.diff import MOST, diff

    lines = diff(options.a, options.b, None if options.all else MOST)
    print("\n".join([f"{options.a} and {options.b} {'differ' if lines else 'are byte-identical'}.", *lines]))
    return 1 if lines else 0


def _inspect(options: argparse.Namespace) -> int:
    require("`ipubuild inspect`")
    from ipubuild.ipu.package.read import read
    from ipubuild.ipu.package.summary import describe, summary

    package = read(options.package)
    text = (
        json.dumps(summary(package), indent=2) if options.json else describe(package, options.by, options.all)
    )
    print(text)
    return 0

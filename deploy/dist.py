"""Packages a binary of rbacd: an archive, the Helm chart and an OCI image, with checksums.

The same inputs give the same bytes. It needs no container engine, no root and no base image: the image gets the
libraries of this machine, which the binary was linked against. That part needs Debian or Ubuntu, whose package
database names their versions and licences.
"""

import argparse
import gzip
import hashlib
import io
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

ROOT = Path(__file__).resolve().parent.parent
# 1980 by default, since tar warns of anything much older.
MTIME = int(os.environ.get("SOURCE_DATE_EPOCH", "315532800"))
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
COMPLETIONS = {"bash": "rbacd.bash", "zsh": "_rbacd", "fish": "rbacd.fish"}
LICENCE_FILE = re.compile(r"(?i)(licen[cs]e|copying|copyright|notice)")
USER = 65532
OCI = "application/vnd.oci.image"


@dataclass(frozen=True)
class Link:
    target: str


@dataclass(frozen=True)
class Folder:
    mode: int = 0o755


Tree = dict[str, Path | bytes | Link | Folder]


def output_of(*command: str | Path) -> str:
    try:
        return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"{command[0]} failed: {error}")


def program(name: str, remedy: str) -> Path:
    """The one that the variable of its name in capitals names, or else the one on PATH."""
    found = shutil.which(os.environ.get(name.upper()) or name, path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    return Path(found).resolve() if found else sys.exit(f"{name} is missing: {remedy}")


def files_under(folder: Path, place: str) -> Tree:
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {f"{place}/{path.relative_to(folder)}": path for path in files}


def tar(tree: Tree) -> bytes:
    """With nothing of this machine's times, users or umask."""
    folders = {str(parent) for name in tree for parent in PurePosixPath(name).parents} - {"."}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name in sorted(folders | tree.keys()):
            member, content = tarfile.TarInfo(name), tree.get(name, Folder())
            member.mtime, member.mode = MTIME, 0o755
            if isinstance(content, Folder):
                member.type, member.mode = tarfile.DIRTYPE, content.mode
                archive.addfile(member)
            elif isinstance(content, Link):
                member.type, member.linkname = tarfile.SYMTYPE, content.target
                archive.addfile(member)
            else:
                data = content.read_bytes() if isinstance(content, Path) else content
                member.size, member.mode = len(data), 0o755 if data.startswith((b"\x7fELF", b"#!")) else 0o644
                archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def compressed(data: bytes) -> bytes:
    return gzip.compress(data, compresslevel=4, mtime=0)


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@cache
def crate_licences() -> bytes:
    """Of every crate that the binary is built from. A text that several share stands once."""
    host = output_of("rustc", "--print=host-tuple").strip()
    metadata = json.loads(output_of("cargo", "metadata", "--locked", "--format-version=1", f"--filter-platform={host}"))
    tree = output_of("cargo", "tree", "--locked", "--package=rbacd", "--edges=normal", "--prefix=none", "--format={p}")
    used = {tuple(line.split()[:2]) for line in tree.splitlines()}
    index = ["Rust's standard library: MIT OR Apache-2.0"]
    crates_by_text: dict[str, set[str]] = defaultdict(set)
    for package in sorted(metadata["packages"], key=lambda package: (package["name"], package["version"])):
        if package["source"] is None or (package["name"], f"v{package['version']}") not in used:
            continue
        crate = f"{package['name']} {package['version']}"
        index.append(f"{crate}: {package['license']}, {package['repository'] or ', '.join(package['authors'])}")
        # At any depth, for the C code that a crate brings.
        for path in sorted(Path(package["manifest_path"]).parent.rglob("*")):
            if LICENCE_FILE.match(path.name) and path.is_file() and path.suffix != ".rs":
                crates_by_text[path.read_text(errors="replace").strip()].add(crate)
    texts = [f"==== {', '.join(sorted(crates))}\n\n{text}" for text, crates in crates_by_text.items()]
    return ("\n\n".join(["rbacd is built from these works.", "\n".join(index), *texts]) + "\n").encode()


def licences(place: str) -> Tree:
    return {f"{place}/LICENSE": ROOT / "LICENSE", f"{place}/THIRD-PARTY-LICENSES": crate_licences()}


def make_archive(binary: Path, top: str) -> bytes:
    tree: Tree = {f"{top}/bin/rbacd": binary, f"{top}/bin/kubectl-rbacd": Link("rbacd")}
    for shell, name in COMPLETIONS.items():
        tree[f"{top}/completions/{name}"] = output_of(binary, "completions", shell).encode()
    for name in ("README.md", "CHANGELOG.md"):
        tree[f"{top}/{name}"] = ROOT / name
    for name in ("docs", "examples"):
        tree |= files_under(ROOT / name, f"{top}/{name}")
    return compressed(tar(tree | licences(top)))


def make_chart(version: str) -> bytes:
    """Helm's package, without the times that it writes."""
    helm, versions = program("helm", "run `make tools`"), [f"--version={version}", f"--app-version={version}"]
    with tempfile.TemporaryDirectory() as scratch:
        output_of(helm, "package", "deploy", f"--destination={scratch}", *versions)
        output_of("tar", "-xf", f"{scratch}/rbacd-{version}.tgz", "-C", scratch)
        tree = files_under(Path(scratch, "rbacd"), "rbacd") | {"rbacd/LICENSE": ROOT / "LICENSE"}
        return compressed(tar(tree))


def debian_package(path: Path) -> str:
    """dpkg knows a file under /lib or under /usr/lib, which are one folder."""
    for name in (str(path.resolve()), str(path.resolve()).removeprefix("/usr")):
        found = subprocess.run(["dpkg-query", "--search", name], capture_output=True, text=True)
        owners = [line.partition(": ")[0] for line in found.stdout.splitlines() if not line.startswith("diversion")]
        if owners:
            return owners[0]
    sys.exit(f"{path} is from no package of this system, so its licence is not known")


def system_tree(programs: Iterable[Path]) -> Tree:
    """nft for `rbacd capture`, the public roots for fetching JWT keys, and the libraries of all programs."""
    program("dpkg-query", "the image is made on Debian or Ubuntu")
    nft = program("nft", "install the package nftables")
    listed = "".join(output_of("ldd", path) for path in (nft, *programs))
    libraries = {Path(path) for path in re.findall(r"(/\S+) \(0x", listed)}
    # Not this machine's own bundle, which may hold private roots.
    roots = sorted(Path("/usr/share/ca-certificates/mozilla").glob("*.crt"))
    if not roots:
        sys.exit("the public roots are missing: install the package ca-certificates")
    tree: Tree = {str(path.relative_to("/")): path for path in libraries}
    tree["usr/local/bin/nft"] = nft
    tree["etc/ssl/certs/ca-certificates.crt"] = b"".join(root.read_bytes() for root in roots)
    tree["etc/nsswitch.conf"] = b"hosts: files dns\n"
    tree["tmp"] = Folder(0o1777)
    tree["etc/os-release"] = Path("/etc/os-release")
    for package in {debian_package(path) for path in (nft, roots[0], *libraries)}:
        name = package.partition(":")[0]
        tree[f"usr/share/doc/{name}/copyright"] = Path(f"/usr/share/doc/{name}/copyright")
        # Where scanners look in an image without dpkg. It also names the source package.
        tree[f"var/lib/dpkg/status.d/{name}"] = output_of("dpkg-query", "--status", package).encode()
    return tree | files_under(Path("/usr/share/common-licenses"), "usr/share/common-licenses")


def envoy_tree(envoy: Path) -> Tree:
    about = (
        f"{output_of(envoy, '--version').split(maxsplit=1)[1].strip()}\n\n"
        "Envoy is the work of the Envoy Project Authors, under the Apache License 2.0, which is in LICENSE.\n"
        "Its source is at https://github.com/envoyproxy/envoy, under the commit above. Its documentation lists the\n"
        'libraries that are linked into it, each with its licence, as "External dependencies".\n'
    )
    return {
        "usr/local/bin/envoy": envoy,
        "usr/share/doc/envoy/LICENSE": Path("/usr/share/common-licenses/Apache-2.0"),
        "usr/share/doc/envoy/README": about.encode(),
    }


def make_image(binary: Path, version: str, commit: str) -> bytes:
    """An OCI layout. What changes least comes first, so that a new release shares the lower layers."""
    envoy = program("envoy", "run `make tools`")
    own: Tree = {"usr/local/bin/rbacd": binary, **licences("usr/share/doc/rbacd")}
    layers = [tar(tree) for tree in (system_tree([binary, envoy]), envoy_tree(envoy), own)]
    layout: Tree = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}

    def store(data: bytes, media_type: str) -> dict[str, object]:
        layout[f"blobs/sha256/{sha256(data)}"] = data
        return {"mediaType": f"{OCI}.{media_type}", "digest": f"sha256:{sha256(data)}", "size": len(data)}

    labels = {"title": "rbacd", "version": version, "revision": commit}
    settings = {
        "architecture": ARCHITECTURE,
        "os": "linux",
        "config": {
            "User": f"{USER}:{USER}",
            "Env": ["PATH=/usr/local/bin"],
            "Entrypoint": ["rbacd"],
            "Labels": {f"org.opencontainers.image.{key}": value for key, value in labels.items()},
        },
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{sha256(layer)}" for layer in layers]},
    }
    config = store(json.dumps(settings).encode(), "config.v1+json")
    stored = [store(compressed(layer), "layer.v1.tar+gzip") for layer in layers]
    manifest = {"schemaVersion": 2, "mediaType": f"{OCI}.manifest.v1+json", "config": config, "layers": stored}
    name = f"localhost/rbacd:{version}"
    names = {"org.opencontainers.image.ref.name": version, "io.containerd.image.name": name}
    entry = store(json.dumps(manifest).encode(), "manifest.v1+json") | {"annotations": names}
    layout["index.json"] = json.dumps({"schemaVersion": 2, "manifests": [entry]}).encode()
    # For `docker load`.
    config_path, *layer_paths = (f"blobs/{blob['digest']}".replace(":", "/") for blob in (config, *stored))
    layout["manifest.json"] = json.dumps([{"Config": config_path, "RepoTags": [name], "Layers": layer_paths}]).encode()
    return tar(layout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("folder", type=Path, help="where to write; the packages that it holds are replaced")
    parser.add_argument("--only", action="append", choices=["archive", "chart", "image"], help="may be repeated")
    args = parser.parse_args()

    binary = args.binary.resolve()
    version, _, commit = output_of(binary, "--version").split()[1].partition("+")
    top = f"rbacd-{version}-linux-{ARCHITECTURE}"
    packages: dict[str, tuple[str, Callable[[], bytes]]] = {
        "archive": (f"{top}.tar.gz", lambda: make_archive(binary, top)),
        "chart": (f"rbacd-{version}.tgz", lambda: make_chart(version)),
        "image": (f"{top}.oci.tar", lambda: make_image(binary, version, commit)),
    }
    made = {name: make() for part, (name, make) in packages.items() if part in (args.only or packages)}
    args.folder.mkdir(parents=True, exist_ok=True)
    for pattern in ("rbacd-*.tar.gz", "rbacd-*.tgz", "rbacd-*.oci.tar"):
        for earlier in args.folder.glob(pattern):
            earlier.unlink()
    for name, data in made.items():
        (args.folder / name).write_bytes(data)
        print(args.folder / name)
    (args.folder / "SHA256SUMS").write_text("".join(f"{sha256(data)}  {name}\n" for name, data in sorted(made.items())))


if __name__ == "__main__":
    main()

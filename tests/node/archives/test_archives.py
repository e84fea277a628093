"""Archives as other programs write them, archives beyond the limits, and damaged ones."""

import bz2
import gzip
import io
import lzma
import os
import random
import stat
import struct
import subprocess
import sys
import tarfile
import zipfile
import zlib

import pytest

from nodestage.errors import NodestageError
from nodestage.node.archives import formats, limits, zips
from nodestage.stores import base
from support import ROOT, read_tree, write_tree
from support.data import FILES, archive_bytes, tar_bytes, zip_bytes, zstd_bytes
from support.fuzz import mutations
from support.inline import stage_file, stage_inline

NAMES = [
    *("-rf", " lead", "trail ", "a\nb", "a\tb", "'\"`$(x)", "*?[a]{b}", "100%25", "#;&|<>", "..."),
    *("\u00e9", "e\u0301", "😀", "\u202egpj", "CON", "case", "CASE", "c:", "x" * 255, "世" * 85),
]


def one_member_zip(name, content=b"x", packed=None, method=0, extra=b"", mode=0o100644, size=None):
    """Field by field, since `zipfile` will not write these."""
    packed = content if packed is None else packed
    sizes = zlib.crc32(content), len(packed), size or len(content), len(name), len(extra)
    common = struct.pack("<HHHL3L2H", 20, 0, method, 0, *sizes)
    local = b"PK\3\4" + common + name + extra + packed
    index = b"PK\1\2\x14\3" + common + struct.pack("<3H2L", 0, 0, 0, mode << 16, 0) + name + extra
    return local + index + b"PK\5\6" + struct.pack("<4H2LH", 0, 0, 1, 1, len(index), len(local), 0)


def zip_by(method, files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def header(name, size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT)


def gnu_tar(folder, *options):
    return subprocess.check_output(["tar", "-C", folder, "-cf", "-", *options, "."])


@pytest.mark.parametrize("kind", ["folder", "web", ".zip", "gnu", "pax"])
def test_any_legal_name_stages_unchanged(project, web, kind):
    names = NAMES + ["back\\slash", os.fsdecode(b"caf\xe9")] * (kind in ("folder", "gnu", "pax"))
    files = {f"{name}/{name}": os.fsencode(name) for name in names}
    source = write_tree(project.folder / "a source's {name} #1 100%", files)
    if kind == "web":
        web.files, source = {f"s/{path}": data for path, data in files.items()}, f"{web.url}/s/"
    elif kind != "folder":
        packed = zip_bytes(files) if kind == ".zip" else gnu_tar(source, f"--format={kind}")
        (source := source.with_suffix(".ZIP" if kind == ".zip" else ".tar")).write_bytes(packed)
    assert read_tree(stage_inline(project.dataset(source)).path) == files


_RUSSIAN = "Привет".encode("cp866")
_FIELD = struct.pack("<BL", 1, zlib.crc32(_RUSSIAN)) + "Привет".encode()
AS_THEY_COME = {
    "macOS's unmarked UTF-8": (one_member_zip("世界".encode()), {"世界": b"x"}),
    "DOS's code page": (one_member_zip("é".encode("cp437")), {"é": b"x"}),
    "a Unicode field": (
        one_member_zip(_RUSSIAN, extra=struct.pack("<2H", 0x7075, len(_FIELD)) + _FIELD),
        {"Привет": b"x"},
    ),
    "backslashes": (one_member_zip(b"a\\b"), {"a/b": b"x"}),
    "self-extracting": (b"MZ" + bytes(2000) + zip_bytes(FILES), FILES),
    "bzip2": (zip_by(zipfile.ZIP_BZIP2, FILES), FILES),
    "LZMA": (zip_by(zipfile.ZIP_LZMA, FILES), FILES),
    "Zstandard": (one_member_zip(b"f", b"xyz", zstd_bytes(b"xyz"), 93), {"f": b"xyz"}),
    "xz": (one_member_zip(b"f", b"xyz", lzma.compress(b"xyz"), 95), {"f": b"xyz"}),
    "compressed twice": (gzip.compress(tar_bytes(FILES, "gz")), FILES),
    "a tar that begins like a zip": (
        header("PK\3\4", 0) + bytes(1024),
        {"PK\3\4": b""},
    ),
}


@pytest.mark.parametrize(("packed", "files"), AS_THEY_COME.values(), ids=AS_THEY_COME)
def test_archives_as_they_come(project, packed, files):
    assert read_tree(stage_file(project, "x.zip", packed).path) == files


@pytest.mark.parametrize("options", ["--format=gnu", "--sparse-version=0.1", "--format=pax"])
def test_holes_and_hard_links_from_gnu_tar(project, options):
    source = write_tree(project.folder / "source", {"holes": b"start"})
    with (source / "holes").open("r+b") as file:
        file.seek(3 << 20)
        file.write(b"middle")
        file.truncate(5 << 20)
    os.link(source / "holes", source / "twin")
    packed = gnu_tar(source, "--sparse", options, *["--format=pax"] * ("version" in options))
    assert len(packed) < 1 << 20
    assert read_tree(stage_file(project, "x.tar", packed).path) == read_tree(source)


def nested(depth):
    return tar_bytes({"n.tar": nested(depth - 1)} if depth > 1 else {"f": b"x"})


REFUSED = {
    "7-Zip file": b"7z\xbc\xaf\x27\x1c" + bytes(600),
    "git-annex pointer": b"/annex/objects/MD5E-s1--0.tar\n",
    "it is JSON": b'{"error": "quota"}',
    "a web page": gzip.compress(b"<html>Sign in</html>"),
    "Deflate64": one_member_zip(b"f", method=9),
    "split zip": one_member_zip(b"f")[:-18] + b"\2" + one_member_zip(b"f")[-17:],
    "one volume of several": header("f", 0, b"M") + bytes(1024),
    "'f' fails its checksum": one_member_zip(b"f", b"abc", bz2.compress(b"abd"), 12),
    "'dev' is a device": one_member_zip(b"dev", mode=stat.S_IFCHR),
    "'l' is a link to '../x', outside": one_member_zip(b"l", b"../x", mode=stat.S_IFLNK),
    "'l' is a link to no possible file": one_member_zip(b"l", b"a\0", mode=stat.S_IFLNK),
    "'../x' would land outside": one_member_zip(b"..\\x"),
    "has no name": tar_bytes({"a": b"", ".": b"x"}),
    "a name of over 255 bytes": tar_bytes({"a": b"", "世" * 86: b""}),
    "more than 200 folders deep": tar_bytes({"d/" * 1500 + "f": b""}),
    "over 3,500 bytes long": zip_bytes({("d" * 200 + "/") * 18 + "f": b""}),
    "more than 4 archives deep": nested(5),
}


@pytest.mark.parametrize("said", REFUSED)
def test_a_refusal_says_why_and_leaves_nothing(project, said):
    with pytest.raises(NodestageError, match=f"^Cannot unpack .*{said}"):
        stage_file(project, "x.tar", REFUSED[said], unpack="nested")
    assert project.cache_entries() == []


def test_what_is_just_within_the_limits_is_staged(project):
    assert stage_file(project, "x.tar", nested(4), unpack="nested").files == 1
    deep = {"d/" * 199 + "f": b"x"}
    assert read_tree(stage_file(project, "y.tar", tar_bytes(deep)).path) == deep


def test_the_count_of_files_is_limited(project, monkeypatch):
    for module, name in ((base, "MOST_FILES"), (limits, "MOST_FILES"), (zips, "MOST_ZIP_MEMBERS")):
        monkeypatch.setattr(module, name, 3)
    write_tree(project.folder, {f"x{s}": archive_bytes(FILES, s) for s in (".tar", ".zip")})
    for source in (write_tree(project.folder / "folder", FILES), "x.tar", "x.zip"):
        with pytest.raises(NodestageError, match=r"holds over 3 files|a zip may hold 3"):
            stage_inline(project.dataset(source))


CAPPED = """
import resource, sys, types
from pathlib import Path
from nodestage import NodestageError
from support.inline import stage_inline
resource.setrlimit(resource.RLIMIT_DATA, (256 << 20, 256 << 20))
resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 20, 64 << 20))
folder = Path(sys.argv[1])
for name in sys.argv[2:]:
    try:
        print(stage_inline(types.SimpleNamespace(file=folder / "job.yaml", notes=folder), name))
    except NodestageError as error:
        print(error)
"""


def test_bombs_are_refused_in_256_mib_and_evict_nothing(project):
    zeros = zstd_bytes(bytes(32 << 20))
    sparse = tarfile.TarInfo("holes")
    sparse.pax_headers = {"GNU.sparse.size": str(1 << 50), "GNU.sparse.map": "0,0"}
    index = one_member_zip(b"f")[32:-22] * 600_000
    crowd = b"PK" + index + b"PK\5\6" + struct.pack("<4H2LH", 0, 0, 1, 1, len(index), 2, 0)
    expands = "the limit is 500 times"
    bombs = [
        (zstd_bytes(header("f", 1 << 40)) + zeros * 30, expands),
        (sparse.tobuf(tarfile.PAX_FORMAT) + bytes(1024), expands),
        (one_member_zip(b"f", size=0xFFFFFFF0), expands),
        (zstd_bytes(tar_bytes({"inner.zip": crowd})), expands),
        (zstd_bytes(header("n", 1 << 30, tarfile.GNUTYPE_LONGNAME)) + zeros * 32, "16.0 MiB"),
        (zstd_bytes(header("n", 1 << 30, tarfile.XHDTYPE)) + zeros * 32, "16.0 MiB"),
        (zstd_bytes(header("n", 0, tarfile.XHDTYPE) * 5000), "damaged"),
        (header("f", -512) + bytes(1024), "damaged"),
        (one_member_zip(b"f", b"x", bz2.compress(bytes(1 << 20)) * 1000, 12), "its checksum"),
        (zstd_bytes(header("f", 1 << 30)) + zeros * 32, "Raise `cluster.cache_limit`"),
    ]
    project.set(cluster={"cache_limit": "300MB"})
    kept = stage_file(project, "kept", b"idle").path
    for number, (packed, _) in enumerate(bombs):
        (project.folder / f"{number}.tar").write_bytes(packed)
        project.dataset(f"{number}.tar", f"b{number}", unpack="nested")
    names = [f"b{number}" for number in range(len(bombs))]
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    command = [sys.executable, "-c", CAPPED, project.folder, *names]
    said = subprocess.check_output(command, env=env, text=True).splitlines()
    assert [line for line, (_, why) in zip(said, bombs, strict=True) if why not in line] == []
    assert [str(entry / "data") for entry in project.cache_entries()] == [kept]


def read_all(packed):
    found, expansion = {}, limits.Expansion(len(packed))
    stream, ignore = io.BufferedReader(io.BytesIO(packed)), lambda _: None
    for member in formats.members(stream, packed[:512], 0, expansion, ignore, ignore):
        found |= {name: bytes(data) for name, data, *_ in member.files}
        if member.chunks and member.size < 1 << 20:
            found[member.name] = b"".join(member.chunks)
    return found


SMALL = {"a": b"alpha" * 9, "é/" + "long" * 30: random.Random(0).randbytes(90), "z": b"z"}
CHECKSUMMED = {
    **{suffix: archive_bytes(SMALL, suffix) for suffix in (".zip", ".tar.bz2", ".tar.xz")},
    ".tgz": gzip.compress(tar_bytes(SMALL), mtime=0),
    "zip with bzip2": zip_by(zipfile.ZIP_BZIP2, SMALL),
    "zip with LZMA": zip_by(zipfile.ZIP_LZMA, SMALL),
}


@pytest.mark.parametrize("kind", CHECKSUMMED)
def test_a_mutated_archive_gives_true_content_or_is_refused(kind):
    refused = 0
    for packed in mutations(CHECKSUMMED[kind], 400):
        try:
            assert set(read_all(packed).values()) <= {*SMALL.values(), b""}, packed
        except NodestageError:
            refused += 1
    assert refused > 100


def test_a_mutated_tar_with_sound_checksums_is_read_or_refused():
    """Or hardly any mutation would get past its header's checksum."""
    sparse = tarfile.TarInfo("holes")
    sparse.pax_headers = {"GNU.sparse.size": "900", "GNU.sparse.map": "0,0", "size": "0"}
    whole = sparse.tobuf(tarfile.PAX_FORMAT) + header("s", 0, b"S") + header("long" * 30, 0)
    whole += tar_bytes(SMALL).rstrip(b"\0") + bytes(511)
    outcomes = set()
    for packed in map(bytearray, mutations(whole, 1500, in_place=True)):
        for at in range(0, len(whole), 512):
            if whole[at + 257 : at + 262] == b"ustar":
                packed[at + 148 : at + 156] = b" " * 8
                packed[at + 148 : at + 155] = b"%06o\0" % sum(packed[at : at + 512])
        try:
            outcomes.add(bool(read_all(bytes(packed))))
        except NodestageError:
            outcomes.add("refused")
    assert outcomes >= {True, "refused"}

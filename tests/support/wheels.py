"""Real wheels in a folder, which stands for a package index."""

import zipfile


def write_wheel(folder, name, version="1.0", files=None, metadata=(), tag="py3-none-any"):
    folder.mkdir(exist_ok=True)
    record = f"{name}-{version}.dist-info"
    head = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *metadata]
    files = {
        f"{name}/__init__.py": f"VERSION = {version!r}\ndef main(): print('I am', VERSION)",
        f"{record}/METADATA": "\n".join(head) + "\n",
        f"{record}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{record}/entry_points.txt": f"[console_scripts]\nrun-{name} = {name}:main\n",
        **(files or {}),
    }
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        for path, content in files.items():
            wheel.writestr(path, content)
        wheel.writestr(
            f"{record}/RECORD", "".join(f"{p},,\n" for p in [*files, f"{record}/RECORD"])
        )


def from_folder(folder, *wanted):
    return ["--no-index", f"--find-links {folder}", *wanted]

"""The installed package as a wheel, for the site to ship. It leaves out the notebooks."""

import base64
import hashlib
import zipfile
from importlib import metadata
from io import BytesIO

from ewc_nb.publish.course_files import PACKAGE, files_below
from ewc_nb.version import __version__

WHEEL = f"ewc_nb-{__version__}-py3-none-any.whl"
DIST_INFO = f"ewc_nb-{__version__}.dist-info"
WHEEL_FIELDS = b"Wheel-Version: 1.0\nGenerator: ewc-nb\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def zipped(files: dict[str, bytes]) -> bytes:
    """A zip file of these files. It holds no dates, so that the same files give the same bytes."""
    buffer = BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16  # a plain file that everyone may read
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def make_wheel() -> bytes:
    """The content of the file `WHEEL`. Building one would need the package's repository and the network."""
    paths = files_below(PACKAGE, skip=((PACKAGE / "notebooks").resolve(),))
    files = {path.relative_to(PACKAGE.parent).as_posix(): path.read_bytes() for path in paths}
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        files[f"{DIST_INFO}/{name}"] = (metadata.distribution("ewc-nb").read_text(name) or "").encode()
    files[f"{DIST_INFO}/WHEEL"] = WHEEL_FIELDS
    record = ""
    for name, content in files.items():
        checksum = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
        record += f"{name},sha256={checksum},{len(content)}\n"
    files[f"{DIST_INFO}/RECORD"] = f"{record}{DIST_INFO}/RECORD,,\n".encode()
    return zipped(files)

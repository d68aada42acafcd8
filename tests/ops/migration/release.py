"""The last release that wrote format 1, taken from this repository's history."""

import io
import subprocess
import zipfile
from pathlib import Path

COMMIT = "7222709"
ROOT = Path(__file__).parents[3]


def unpack(folder):
    """Python imports that release if it starts in this folder, with ROOT on its path for the tests' own modules."""
    archive = subprocess.check_output(["git", "archive", "--format=zip", COMMIT, "celery_idem"], cwd=ROOT)
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    return folder

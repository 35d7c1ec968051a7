"""Writes a repository from which a lab can host a leaderboard on GitHub Pages."""

import re
import shutil
from pathlib import Path

from tad_eval.errors import TadError
from tad_eval.paths import TEMPLATES_DIRECTORY

_TEMPLATE_FILES = {"README.md": "README.md", ".github/workflows/leaderboard.yml": "leaderboard.yml"}
# An HTTP URL with user information, unless its token or password is a ${VARIABLE}, which pip expands.
_EMBEDDED_CREDENTIAL = re.compile(r"https?://(?!(?:[^/@:]*:)?\$\{\w+\}@)[^/@]+@")


def write_repository(directory: Path, requirement: str) -> None:
    """Create the repository's files in `directory`. `requirement` is what pip installs tad-eval from."""
    if _EMBEDDED_CREDENTIAL.search(requirement):
        raise TadError(
            "The URL in --install contains a credential, which would be committed in requirements.txt. "
            "Replace it with an environment variable, as in git+https://${INSTALL_TOKEN}@github.com/OWNER/tad-eval."
        )
    generated_files = {
        "requirements.txt": f"{requirement}\n",
        # A receipt identifies its bundle by a content hash, so git must not convert line endings.
        ".gitattributes": "bundles/** -text\n",
        ".gitignore": "/site/\n/results/\n",
        "bundles/.gitkeep": "",
        "receipts/.gitkeep": "",
    }
    if existing_names := [name for name in (*_TEMPLATE_FILES, *generated_files) if (directory / name).exists()]:
        raise TadError(f"{directory / existing_names[0]} already exists. Choose a new directory.")
    for name in (*_TEMPLATE_FILES, *generated_files):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
    for name, template in _TEMPLATE_FILES.items():
        shutil.copyfile(TEMPLATES_DIRECTORY / "host" / template, directory / name)
    for name, text in generated_files.items():
        (directory / name).write_text(text, encoding="utf-8")

"""Checks the sibling ranges, builds everything into dist/, and prints the tags and the order of upload.

It tags nothing and uploads nothing.
"""

import subprocess
import sys
from pathlib import Path

from distributions import build, git
from projects import ROOT, range_errors, read_projects


def main(root: Path) -> None:
    projects = read_projects(root)
    if errors := range_errors(projects):
        raise SystemExit("\n".join([*errors, "Nothing was built."]))
    for name, project in projects.items():
        out = build(project, root / "dist" / name).parent
        subprocess.run([sys.executable, "-m", "twine", "check", "--strict", *out.iterdir()], check=True)

    tags = git(root, "tag", "--list").split()
    new = [project for project in projects.values() if project.tag not in tags]
    print("\nTags:" if new else "\nEvery version has its tag already. Raise a version to release it.")
    for project in new:
        print(f"  git tag {project.tag}")
    if new:
        print("\nUpload in this order:")
    for number, project in enumerate(new, 1):
        files = sorted(file.name for file in (root / "dist" / project.name).iterdir())
        print(f"  {number}. dist/{project.name}: {', '.join(files)}")
    if git(root, "status", "--porcelain", "--untracked-files=no"):
        print("\nThese were built with uncommitted changes. Commit and build again before you tag.")


if __name__ == "__main__":
    main(ROOT)

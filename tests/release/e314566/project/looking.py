import os
from pathlib import Path


def survey(folder: Path) -> list[str]:
    """It lists a folder and probes for a path, so its result is found through a lead."""
    print(f"Surveyed with {os.environ.get('LICENCE', 'no licence')}.")
    return [*sorted(path.name for path in folder.iterdir()), str((folder / "absent.md").exists())]

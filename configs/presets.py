"""Launch presets: files of `nibble serve` options, in the form that vLLM's --config reads."""

from pathlib import Path

FOLDER = Path(__file__).parent / "launch"


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.yaml"))}

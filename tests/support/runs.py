"""Days of data for the commands' tiny.nest, and a look at what a run has saved."""

from pathlib import Path

from nestc_runtime.checkpoints.reading import open_checkpoint

TRAIN = "train tiny.nest --set batch=8 --json"


def write_day(name, rows, day=0, flipped=False):
    """A click follows the user, unless it is `flipped`."""
    users = ((3 * row + day) % 20 for row in range(rows))
    lines = (f"{u},{n % 3} {(n + day) % 7},{(u + flipped) % 2}\n" for n, u in enumerate(users))
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("user,seen,click\n" + "".join(lines))


def saved(folder="run"):
    return [int(path.name[5:]) for path in sorted(Path(folder).glob("step-*"))]


def checksums(folder):
    """Equal exactly if all weights and optimizer state of two whole checkpoints are."""
    return [part.sha256 for part in open_checkpoint(Path(folder)).manifest.parts]

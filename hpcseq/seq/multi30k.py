"""Downloads Multi30k (task 1, raw text) from its authors' repository. The submitter runs this."""

import hashlib
import sys
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from hpcseq.errors import UsageError
from hpcseq.runs import files

URL = "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d/data/task1/raw"
TIMEOUT_SECONDS = 30
SHA256 = {
    "test_2016_flickr.cs.gz": "200a4a74cc9560f051924abb9803be008d1908d77f747e9141aeb86dfd2797f1",
    "test_2016_flickr.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
    "test_2016_flickr.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
    "test_2016_flickr.fr.gz": "6d326e188d259fb1d04ac19eae3af956559b3a0b93d7635e56c90987c40c8b90",
    "train.cs.gz": "a65adb8b32e3bc664f21ecba7a6e7f6950fd1f405e135f7c312faabdb6255077",
    "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "train.fr.gz": "622e75069e9f4c577425c4f277116ce66e63a2401c0a2312d90073cb12379a3c",
    "val.cs.gz": "b63226e05c4bd5dd6a42897d74b86a1b9d2c31498252c572b1ea7f7996927fcc",
    "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
    "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
    "val.fr.gz": "ca3106f1a72390591d25f6c45cb4cd39dec4cd3f123e099748a3ce5256c160e9",
}


def download(names: list[str], folder: Path) -> None:
    """Download the named files into `folder`, except those that are there and intact."""
    for name in names:
        if name not in SHA256:
            raise UsageError(
                f"Multi30k has no {name} to download; use the splits train, val and "
                "test_2016_flickr and the languages en, de, fr and cs, or set data.dir"
            )
    for name in names:
        path = folder / name
        try:
            if files.exists(path) and _intact(name, files.read_bytes(path)):
                continue
            content = _fetch(name)
            folder.mkdir(parents=True, exist_ok=True)
            files.write(path, content)
        except OSError as error:
            raise UsageError(
                f"cannot save {path}: {error.strerror}; set root to a writable folder"
            ) from None


def _fetch(name: str) -> bytes:
    url = f"{URL}/{name}"
    fix = "copy Multi30k's files to a folder and set data.dir to it"
    print(f"downloading {url}", file=sys.stderr)
    try:
        with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            content: bytes = response.read()
    except (OSError, HTTPException) as error:
        raise UsageError(f"cannot download {url} ({error}); {fix}") from None
    if not _intact(name, content):
        raise UsageError(f"{url} arrived with the wrong checksum; try again, or {fix}")
    return content


def _intact(name: str, content: bytes) -> bool:
    return hashlib.sha256(content).hexdigest() == SHA256[name]

"""Public prompt sets, fetched from their authors' repositories at first use and then kept."""

import http.client
import logging
import os
import shutil
import tempfile
import urllib.request
from pathlib import Path

from pardec.errors import UsageError
from pardec.system.folders import cache_folder
from pardec.text.prompts.files import PromptFile

HOST = "https://raw.githubusercontent.com"
PUBLIC_SETS = {
    "spec_bench": "hemingkx/Spec-Bench/refs/heads/main/data/spec_bench/question.jsonl",
    "gsm8k": "openai/grade-school-math/master/grade_school_math/data/test.jsonl",
    "humaneval": "openai/human-eval/master/data/HumanEval.jsonl.gz",
}
TIMEOUT_SECONDS = 30

log = logging.getLogger(__name__)


def fetch_public_set(name: str) -> Path:
    """`PARDEC_DATA_MIRROR` stands in for the host. Only a download that reads as prompts is kept."""
    url = f"{os.environ.get('PARDEC_DATA_MIRROR', HOST).rstrip('/')}/{PUBLIC_SETS[name]}"
    folder = cache_folder("prompts")
    if folder is None:
        raise UsageError(f"There is no place to keep {name}. Set PARDEC_CACHE to a writable folder.")
    path = folder / f"{name}.jsonl"
    if not path.exists():
        log.info("Fetching %s", url)
        try:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                download = Path(scratch, path.name)
                with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, download.open("wb") as file:
                    shutil.copyfileobj(response, file)
                    if response.length:
                        raise OSError("the download was cut off")
                sum(1 for _ in PromptFile(download))
                download.replace(path)
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = "it did not hold prompts" if isinstance(error, UsageError) else getattr(error, "reason", error)
            raise UsageError(
                f"Cannot fetch {name} from {url} ({reason}). Download it elsewhere, and give its path to --prompts."
            ) from None
    return path

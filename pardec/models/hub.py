"""Finds a model's files: in a folder, or on the Hugging Face Hub and in its cache."""

import contextlib
import dataclasses
import hashlib
import json
import os
import shlex
from pathlib import Path
from typing import Any, Self

from pardec.errors import UsageError
from pardec.models.gguf.layout import described
from pardec.models.workdir import model_folder

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
# Everything but weights: config, tokenizer, chat template and the index of the shards.
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.spm"]
MODEL_FILES = [
    *("*config.json", "*.index.json", "*.safetensors", "*.jinja", "*.model", "training.json"),
    *("tokenizer.json", "vocab.json", "vocab.txt", "*.spm", "merges.txt", "*tokens*.json", "chat_template.json"),
]
PATIENCE_SECONDS = 3  # with the Hub, where a cached copy would do
CONVERSION = (
    "import glob, torch, safetensors.torch as s; "
    "s.save_file({{name: x.contiguous().clone() for file in glob.glob('{pickles}') "
    "for name, x in torch.load(file, map_location='cpu', weights_only=True).items()}}, '{target}')"
)


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """The files of a model in a folder or on the Hub, of which the weights are fetched on demand."""

    name: str
    folder: Path
    on_hub: bool
    gguf: Path | None = None  # the file that holds the weights, which the folder then only describes

    @classmethod
    def find(cls, model: str | os.PathLike[str], revision: str | None = None) -> Self:
        """Fetches the small files only, so that a mistake shows before any weights are downloaded."""
        name = os.fspath(model)
        path = Path(os.path.expanduser(name))
        is_gguf = name.lower().endswith((".gguf", "-gguf")) or (os.path.isdir(path) and any(path.glob("*.gguf")))
        if is_gguf and not any(path.glob("*.safetensors")):
            file = _gguf_file(name, path, revision)
            return cls(name, described(file), on_hub=False, gguf=file)
        if name and os.path.isdir(path):
            if revision is not None:
                raise UsageError(f"{name} is a folder, and only a Hub model has revisions. Leave out revision.")
            return cls(name, model_folder(path), on_hub=False)
        if os.path.isfile(path):
            raise UsageError(f"The model {name} is a file. Name the folder that holds config.json and the weights.")

        try:
            folder = _small_files(name, revision)
        except Exception as error:
            raise _explain(name, error) from error
        return cls(name, Path(folder), on_hub=True)

    def revision(self) -> str:
        """Returns the Hub's commit, or for a folder a mark that changes when its files are saved again."""
        if self.on_hub:
            return self.folder.name
        files = sorted(path for path in self.folder.iterdir() if path.suffix in (".safetensors", ".json", ".jinja"))
        files = [self.gguf] if self.gguf else files
        marks = [(path.name, path.stat().st_size, int(path.stat().st_mtime)) for path in files if path.exists()]
        return hashlib.sha256(repr(marks).encode()).hexdigest()[:12]

    def shards(self) -> list[str]:
        """Returns the names of the files that hold the weights."""
        index = None if (self.folder / WEIGHTS).is_file() else read_json(self.folder / INDEX)
        return sorted(set(index.get("weight_map", {}).values())) if index else [WEIGHTS]

    def fetch(self, filename: str) -> Path | None:
        """Returns a file's path, after a download if need be, or None if the model has no such file."""
        path = self.folder / filename
        if path.is_file():
            return path
        if not self.on_hub:
            return None

        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, filename, revision=self.folder.name))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:
            raise _explain(self.name, error) from error

    def without_safetensors(self, target: str, pickles: str) -> UsageError:
        """Returns the error for weights that are missing or pickled, with the command that converts them."""
        folder = shlex.quote(self.name.rpartition("/")[2] if self.on_hub else str(self.folder))
        download = f"hf download {self.name} --revision {self.folder.name} --local-dir {folder} && " * self.on_hub
        if not (self.on_hub or any(self.folder.glob(pickles))):
            return UsageError(f"{self.name} has no {target}. pardec reads safetensors only: copy the file there.")
        return UsageError(
            f"{self.name} has no {target}, and pardec does not unpickle. With torch installed, this converts it; "
            f"then name the folder {folder}:\n"
            f'{download}cd {folder} && python -c "{CONVERSION.format(pickles=pickles, target=target)}"'
        )


def read_json(path: Path) -> dict[str, Any] | None:
    try:
        fields = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read {path} ({error}). Repair it or download it again.") from None
    if not isinstance(fields, dict):
        raise UsageError(f"{path} does not hold a JSON object. Repair it or download it again.")
    return fields


def _gguf_file(name: str, path: Path, revision: str | None) -> Path:
    """Takes a file, a folder with just one, or OWNER/NAME/FILE.gguf on the Hub."""
    local = sorted(path.glob("*.gguf")) if path.is_dir() else [path] * path.is_file()
    if len(local) == 1:
        return local[0]
    *repository, filename = name.split("/", 2)
    if local or len(repository) < 2 or not filename.lower().endswith(".gguf"):
        raise UsageError(f"{name} is not one GGUF file. Name a path, or OWNER/NAME/FILE.gguf on the Hub.")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download("/".join(repository), filename, revision=revision))
    except Exception as error:
        raise _explain(name, error) from error


def _small_files(name: str, revision: str | None) -> str:
    from huggingface_hub import errors, hf_hub_download, snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import tqdm

    class Hidden(tqdm):
        def __init__(self, *arguments: Any, **options: Any):
            super().__init__(*arguments, **options | {"disable": True})

    configs = (try_to_load_from_cache(name, file, revision=revision) for file in ("config.json", "adapter_config.json"))
    is_cached = any(isinstance(found, str) for found in configs)
    if is_online := _hub_answers(name, revision):
        # The commit is that of a file, as in transformers: a mirror may describe one that it does not hold.
        with contextlib.suppress(errors.RemoteEntryNotFoundError):
            revision = Path(hf_hub_download(name, "config.json", revision=revision, tqdm_class=Hidden)).parent.name
    wanted: Any = {"revision": revision, "allow_patterns": SMALL_FILES, "ignore_patterns": ["*/*"]}
    return snapshot_download(name, **wanted, local_files_only=is_cached and not is_online, tqdm_class=Hidden)


def _hub_answers(name: str, revision: str | None) -> bool:
    """`snapshot_download` has no timeout, and would wait for ever on a silent network, even for a cached model."""
    from huggingface_hub import model_info

    try:
        model_info(name, revision=revision, timeout=PATIENCE_SECONDS)
    except Exception:
        return False
    return True


def _explain(name: str, error: Exception) -> UsageError:
    """The Hub client's errors come from several HTTP libraries, and often wrap the real cause."""
    from huggingface_hub import errors

    causes = (error, error.__cause__)
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return UsageError(
            f"The model {name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
        )
    if isinstance(error, errors.HFValidationError):
        return UsageError(f"The model {name!r} is neither a folder nor a Hub id (owner/name). Check the path.")
    if any(isinstance(cause, errors.RevisionNotFoundError) for cause in causes):
        return UsageError(f"The model {name} has no such revision. Name one of its branches, tags or commits.")
    if statuses & {401, 403, 404}:
        return UsageError(
            f"The model {name} is not a folder, and the Hub has no such model for you. "
            "Check the spelling, or run `hf auth login` if it is private or gated."
        )
    if isinstance(error, OSError) and error.errno and error.strerror:
        return UsageError(f"Cannot store the model {name}: {error.strerror}. Set HF_HOME to a folder with room.")
    return UsageError(
        f"The model {name} is not a folder or fully cached, and the Hub cannot be reached ({type(error).__name__}). "
        "Check the connection and HF_HUB_OFFLINE, or name a local folder."
    )

"""Reads a sound in any format, and cuts it into the windows that Whisper hears."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from pardec.errors import UsageError, check_range
from pardec.media import files

Samples = Float[np.ndarray, " samples"]

MAX_HOURS = 3
LOUDEST = 10  # decoders overshoot 1 a little, and integers that were not scaled by far
SEARCHED_SHARE = 1 / 6  # of a window, at its end, for a pause to cut at
PAUSES_PER_WINDOW = 150  # so that a pause is 0.2 s of Whisper's 30


def read_audio(given: Any, rate: int) -> Samples:
    """Returns one channel at that sample rate, from a file or from `(samples, rate)`."""
    return _from_file(given, rate) if files.is_file(given) else _from_array(given, rate)


def in_windows(samples: Samples, size: int) -> Iterator[Samples]:
    """Cuts a long sound at the quietest moment near the end of each window, so that no word is split."""
    pause = max(size // PAUSES_PER_WINDOW, 1)
    searched = int(size * SEARCHED_SHARE) // pause * pause
    while len(samples) > size:
        latest = min(size, len(samples) - searched)  # in a mere moment of sound, the model would invent words
        energies = np.square(samples[latest - searched : latest]).reshape(-1, pause).sum(1)
        cut = latest - pause * int(energies[::-1].argmin()) - pause // 2
        yield samples[:cut]
        samples = samples[cut:]
    yield samples


class Spectrograms:
    """A checkpoint's own feature extractor."""

    def __init__(self, folder: Path):
        self._folder = folder

    @functools.cached_property
    def _extractor(self) -> Any:
        from transformers import WhisperFeatureExtractor

        try:
            return WhisperFeatureExtractor.from_pretrained(self._folder)
        except (OSError, ValueError):
            raise UsageError(f"Cannot read preprocessor_config.json in {self._folder}. Copy the model's own.") from None

    def windows(self, given: Any) -> list[Samples]:
        return list(in_windows(read_audio(given, self._extractor.sampling_rate), self._extractor.n_samples))

    def __call__(self, window: Samples) -> Float[np.ndarray, "frames mel_bins"]:
        features = self._extractor(window, sampling_rate=self._extractor.sampling_rate, return_tensors="np")
        return np.ascontiguousarray(features.input_features[0].T, np.float32)


def _from_file(given: Any, rate: int) -> Samples:
    import av

    # Before version 19, which dropped this option, PyAV fails on a tag that is not UTF-8.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    with files.opened(given, "audio") as (file, name):
        too_long = UsageError(f"The sound in {name} is longer than {MAX_HOURS} hours. Split it.")
        try:
            # A playlist would have FFmpeg open other files and addresses.
            with av.open(file, "r", options={"protocol_whitelist": "none"}, **lenient) as container:
                if not container.streams.audio:
                    raise UsageError(f"There is no sound in {name}. Give a recording, such as WAV, MP3 or FLAC.")
                if (container.duration or 0) > MAX_HOURS * 3600 * av.time_base:
                    raise too_long
                resampler = av.AudioResampler("flt", rate=rate)
                pieces = [np.zeros(0, np.float32)]
                total = 0
                for frame in itertools.chain(container.decode(audio=0), [None]):
                    for resampled in resampler.resample(frame):
                        pieces.append(resampled.to_ndarray().reshape(resampled.samples, -1).mean(1))
                        total += resampled.samples
                    if total > MAX_HOURS * 3600 * rate:
                        raise too_long
        except UsageError:
            raise
        except (av.FFmpegError, ValueError, OSError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UsageError(f"Cannot read {name} as audio ({reason}). Give a whole WAV, MP3 or FLAC file.") from None
    return _checked(np.concatenate(pieces), name)


def _from_array(given: Any, rate: int) -> Samples:
    from scipy.signal import resample_poly

    pair = (given.get("array"), given.get("sampling_rate")) if isinstance(given, Mapping) else given
    if not (isinstance(pair, tuple) and len(pair) == 2):
        raise UsageError(f"audio is a file, its bytes or (samples, sample rate), not {given!r:.60}.")
    samples = np.asarray(pair[0])
    check_range("The sample rate", pair[1], 1000, 1_000_000, whole=True)
    if samples.dtype.kind != "f" or samples.ndim not in (1, 2):
        raise UsageError(f"The samples are {samples.dtype}{list(samples.shape)}. Give floats from -1 to 1.")
    if samples.ndim == 2:
        samples = samples.mean(int(np.argmin(samples.shape)))
    if len(samples) > MAX_HOURS * 3600 * pair[1]:
        raise UsageError(f"The sound is longer than {MAX_HOURS} hours. Split it.")
    return _checked(resample_poly(samples, rate, pair[1]).astype(np.float32), "the audio")


def _checked(samples: Samples, name: str) -> Samples:
    if not len(samples) or not np.isfinite(samples).all():
        raise UsageError(f"The sound in {name} is empty, or has samples that are not finite. Give a recording.")
    if (peak := np.abs(samples).max()) > LOUDEST:
        raise UsageError(f"The samples in {name} reach {peak:.0f}. Scale them to lie from -1 to 1.")
    return samples

"""Whisper on recordings that mix speech with music, hiss and silence, against faster-whisper with its voice filter.

python benchmarks/shows.py DATA BUNDLE [--model NAME] [--seeds FIRST COUNT] [--only shows|times]

It needs faster-whisper. BUNDLE was built from the model, and has an int8 artifact and an fp32 one.
"""

import argparse
import csv
import difflib
import time
from pathlib import Path

import modelport  # isort: skip - switches telemetry off
import av
import numpy as np
import transformers
from rounds import settle

from modelport.build.verify.metrics import count_word_errors
from modelport.runtime.bundle.open import open_bundle
from modelport.runtime.media.audio import read_audio
from modelport.runtime.system.cpu import default_threads, this_cpu

RATE = 16000


def music(random, count):
    """Chords, a melody with vibrato, and drums."""
    beat, root = int(RATE * random.uniform(0.22, 0.5)), random.uniform(110, 220)
    time, scale, decay = np.arange(beat) / RATE, np.array([0, 2, 4, 5, 7, 9, 11, 12]), random.uniform(0.5, 6)
    beats = []
    for number in range(count // beat + 1):
        chord = scale[(number // 4 * 3 + np.array([0, 2, 4])) % 7]
        pitches = root * 2 ** (np.append(chord, 12 + random.choice(scale)) / 12)
        phases = 2 * np.pi * pitches[:, None] * time
        phases[-1] += 0.8 * np.sin(2 * np.pi * 6 * time)
        tones = sum(np.sin(harmonic * phases) / harmonic for harmonic in range(1, 7)).sum(0) * np.exp(-decay * time)
        drum = random.normal(0, 1.5, beat) if number % 2 else 3 * np.sin(2 * np.pi * 60 * time)
        beats.append(tones + drum * np.exp(-25 * time))
    return random.uniform(0.01, 0.06) * np.concatenate(beats)[:count]


def hiss(random, count):
    return np.convolve(
        random.normal(0, 10 ** random.uniform(-2.7, -1.5), count), np.ones(random.integers(1, 6)), "same"
    )


def silence(random, count):
    return np.zeros(count)


def read_clips(data):
    with (data / "speech/metadata.csv").open(newline="") as file:
        return [(read_audio(data / "speech" / row["file_name"]), row["transcription"]) for row in csv.DictReader(file)]


def show(clips, seed, path):
    """It opens with music. Gives what is said, and the seconds between which each clip lies."""
    random = np.random.default_rng(seed)
    parts, texts, places = [music(random, int(RATE * random.uniform(8, 40)))], [], []
    for number in random.permutation(len(clips))[: random.integers(4, len(clips) + 1)]:
        (audio, text), start = clips[number], sum(map(len, parts))
        places.append((start / RATE, (start + len(audio)) / RATE))
        texts.append(text)
        between = (music, hiss, silence)[random.integers(3)]
        parts += [audio * random.uniform(0.4, 1), between(random, int(RATE * 2 ** random.uniform(-1, 4.5)))]
    frame = av.AudioFrame.from_ndarray(np.concatenate(parts).clip(-1, 1).astype(np.float32)[None], "flt", "mono")
    frame.rate, frame.pts = RATE, 0
    with av.open(path, "w") as file:
        stream = file.add_stream("aac", 44100)
        file.mux([*stream.encode(frame), *stream.encode()])
    return " ".join(texts), places


def artifact(bundle, precision):
    names = [each.name for each in open_bundle(bundle).manifest.artifacts if each.precision == precision]
    return modelport.load(bundle, names[-1])


def contenders(arguments):
    """Each takes a path, and gives the words with their times."""
    import ctranslate2
    import faster_whisper

    if not (converted := arguments.work / Path(arguments.model).name).exists():
        files = ["tokenizer.json", "preprocessor_config.json"]
        ctranslate2.converters.TransformersConverter(arguments.model, copy_files=files).convert(str(converted))
    peer = faster_whisper.WhisperModel(str(converted), "cpu", compute_type="int8", cpu_threads=default_threads())
    model = artifact(arguments.bundle, "int8")

    def ours(path, **options):
        chunks = model.predict(path, timestamps="word", **options)["chunks"]
        return [(each["text"], *each["timestamp"]) for each in chunks]

    def theirs(path, beams):
        segments, _ = peer.transcribe(str(path), beam_size=beams, vad_filter=True, word_timestamps=True)
        return [(word.word, word.start, word.end) for segment in segments for word in segment.words]

    peers = {f"faster-whisper, {beams} beam(s)": lambda path, beams=beams: theirs(path, beams) for beams in (1, 5)}
    return {"modelport": ours, "modelport, 1 beam": lambda path: ours(path, num_beams=1)} | peers


def shows(arguments):
    clips, (first, count) = read_clips(arguments.data), arguments.seeds
    calls = contenders(arguments)
    totals = {name: np.zeros(4) for name in calls}
    for seed in range(first, first + count):
        said, places = show(clips, seed, path := arguments.work / f"{seed}.m4a")
        for name, call in calls.items():
            if seed == first:
                call(path)  # Warms it up.
            settle()
            started = time.perf_counter()
            words = call(path)
            seconds = time.perf_counter() - started
            outside = sum(not any(a <= (start + end) / 2 <= b for a, b in places) for _, start, end in words)
            totals[name] += (*count_word_errors(said, "".join(word[0] for word in words)), outside, seconds)
    print("| | word errors | words outside the speech | seconds | against modelport |\n" + "|---" * 5 + "|")
    for name, (errors, words, outside, seconds) in totals.items():
        ratio = seconds / totals["modelport"][3]
        print(f"| {name} | {errors:.0f} in {words:.0f} | {outside:.0f} | {seconds:.1f} | {ratio:.2f}× |")


def times(arguments):
    """On each clip, and on all of them twice over as one long recording."""
    clips = [audio for audio, _ in read_clips(arguments.data)]
    recordings = [*clips, np.concatenate(clips * 2)]
    pipeline = transformers.pipeline("automatic-speech-recognition", arguments.model)
    wanted = [pipeline(each, return_timestamps="word", generate_kwargs={"num_beams": 1}) for each in recordings]
    print("| | filter | same words | of those, within 40 ms | largest gap |\n" + "|---" * 5 + "|")
    for precision in ("fp32", "int8"):
        model = artifact(arguments.bundle, precision)
        for is_filtered in (False, True):
            gaps = []
            for audio, theirs in zip(recordings, (each["chunks"] for each in wanted), strict=True):
                ours = model.predict(audio, timestamps="word", vad_filter=is_filtered)["chunks"]
                texts = ([word["text"] for word in side] for side in (ours, theirs))
                for a, b, size in difflib.SequenceMatcher(None, *texts, autojunk=False).get_matching_blocks():
                    pairs = zip(ours[a : a + size], theirs[b : b + size], strict=True)
                    gaps += [np.abs(np.subtract(x["timestamp"], y["timestamp"])).max().round(3) for x, y in pairs]
            same, near = (
                f"{len(gaps)} of {sum(len(each['chunks']) for each in wanted)}",
                sum(gap <= 0.04 for gap in gaps),
            )
            print(f"| {precision} | {is_filtered} | {same} | {near} | {1000 * max(gaps):.0f} ms |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with speech/")
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--seeds", nargs=2, type=int, default=[200, 24])
    parser.add_argument("--only", choices=["shows", "times"])
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks/shows"))
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    transformers.logging.set_verbosity_error()
    print(f"{given.model} on {this_cpu()}, {default_threads()} threads")
    for part in (shows, times):
        if given.only in (None, part.__name__):
            part(given)

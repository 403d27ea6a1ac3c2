"""The kinds of sample, and the suffixes of their files."""

from pathlib import PurePath
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["arrays", "audio", "image", "text"]

PARQUET = (".parquet", ".pq")
READABLE = (
    "Samples are arrays (.npy, .npz), audio (.wav, .flac, .mp3, .m4a and the like), "
    "images (.jpg, .png, .tif, .webp and the like) or text (.txt, .csv, .tsv, .jsonl, .parquet)."
)

_USUAL: dict[Kind, str] = {
    "arrays": ".npy .npz",
    "audio": ".wav .flac",
    "image": ".jpg .jpeg .png .bmp .webp .tif .tiff .gif .ppm .pgm",
    "text": ".txt .csv .tsv .jsonl .ndjson " + " ".join(PARQUET),
}
# What else FFmpeg and Pillow decode. They are not asked, since either may be missing.
_OTHER: dict[Kind, str] = {
    "audio": (
        ".mp3 .mp2 .mp1 .mpga .ogg .oga .opus .aif .aiff .aifc .au .snd .caf .wave .bwf .w64 .rf64 .sph .nist .gsm "
        ".voc .avr .paf .pvf .sf .ircam .svx .8svx .wve .m4a .m4b .aac .ac3 .amr .wma .wv .ape .mka .weba "
        ".mp4 .m4v .mov .3gp .webm .mkv .avi .flv .mpg .mpeg .mts .m2ts"
    ),
    "image": (
        ".jfif .jpe .jif .pjpeg .pjp .mpo .apng .avif .avifs .jp2 .j2k .j2c .jpc .jpf .jpx .pbm .pnm .pfm .dib .tga "
        ".icb .vda .vst .ico .cur .icns .pcx .dcx .psd .qoi .dds .sgi .rgb .rgba .bw .ras .xbm .xpm .im .msp .blp "
        ".pcd .pxr .fits"
    ),
}
_KINDS = {suffix: kind for table in (_USUAL, _OTHER) for kind, suffixes in table.items() for suffix in suffixes.split()}
_USUAL_MEDIA = {suffix for kind, suffixes in _USUAL.items() if kind != "text" for suffix in suffixes.split()}


def kind_of(path: PurePath) -> Kind | None:
    return _KINDS.get(path.suffix.lower())


def precedence(path: PurePath) -> int:
    """Among files that differ only in suffix, the highest are the samples: a.mp3 and a.txt merely accompany a.wav."""
    if path.suffix.lower() in _USUAL_MEDIA:
        return 2
    return 0 if kind_of(path) in (None, "text") else 1

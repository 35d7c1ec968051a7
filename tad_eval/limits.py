"""Input limits. They are far above real use, and make an invalid file fail fast."""

MAX_CLIP_SECONDS = 1800
MAX_CLIP_BYTES = 2**31
# One audio token spans 40 ms in Qwen2-Audio; the processors silently drop shorter audio.
MIN_CLIP_SECONDS = 0.04
MAX_QUESTION_CHARACTERS = 2000
MAX_OPTION_COUNT = 1000
MAX_ROW_COUNT = 1_000_000
# The size of a text file, and the decoded size of a Parquet file's text columns.
MAX_TEXT_FILE_BYTES = 2**28
# Cells and list items in one table file. Each becomes a Python object, however well the file compresses it.
MAX_TABLE_VALUES = 20_000_000
MAX_JSON_DEPTH = 100
# A Parquet file's embedded audio may decode to MAX_TEXT_FILE_BYTES plus this multiple of the file's size.
MAX_AUDIO_EXPANSION_RATIO = 100
# The default for max_gen_toks, which a task or --gen_kwargs overrides.
MAX_NEW_TOKENS = 256

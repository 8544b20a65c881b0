"""The limits on input. Each is well above real use, and `docs/limits.md` states them all."""

IMAGE_PIXELS = 250_000_000
TABLE_ROWS = 20_000_000
TABLE_COLUMNS = 20_000
TABLE_CELLS = 500_000_000
TABLE_LINE_BYTES = 8_000_000
CELL_CHARACTERS = 1_000_000
# A zip or a workbook may unpack to this many bytes, plus this many times its own size.
UNPACKED_BYTES = 250_000_000
UNPACKED_RATIO = 100
NESTING = 100  # levels of JSON, of YAML and of folders
YAML_VALUES = 250_000  # in one config, once its aliases are expanded
CLASSES = 100_000
HEAD_WIDTH = 65_536
HEAD_PARAMETERS = 1_000_000_000
IMAGE_SIDE = 8_192  # of `data.image_size`
IMAGE_SCALE = 16  # of `data.image_scale`

# SHIM
from robust_clip.runs import migrations

HEADERS_WHERE_A_BLANK_DROPS = migrations._HEADERS_WHERE_A_BLANK_DROPS
SHOWS_IGNORED_COLUMNS = ""
